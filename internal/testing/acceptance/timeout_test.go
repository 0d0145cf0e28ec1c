package acceptance

import (
	"testing"
	"time"

	"github.com/dscc-dev/dscc/runtime"
)

func TestP11AHungRankEndsTheOthersByDefault(t *testing.T) {
	t.Parallel()
	var waited time.Duration
	err := regression.on(4, 1, 2).runOnFakeClock(t, func(r rank) {
		if r.train(2, deepSpeedPattern); r.Rank() != 2 {
			deepSpeedPattern(r)
			return
		}
		since := time.Now()
		<-r.ctx.Done()
		waited = time.Since(since)
	})
	wantError(t, err, runtime.ErrStuck, "dscc.collective_timeout")
	wantMatch(t, err.Error(), `rank 1 is in step 3, [^;]*waiting for all_reduce[^;]*; rank 2 is in step 3, outside the engine`)
	if waited != 600*time.Second {
		t.Errorf("the job ended after %v", waited)
	}
}

func TestCollectiveTimeoutLimitsEachWaitAlone(t *testing.T) {
	t.Parallel()
	for setting, delay := range map[string]time.Duration{"dscc.collective_timeout=60": 50 * time.Second, "dscc.collective_timeout=0": 24 * time.Hour} {
		err := regression.on(2, 1, 2).with(setting).runOnFakeClock(t, func(r rank) {
			for range 3 {
				time.Sleep(time.Hour + time.Duration(r.Rank())*delay)
				deepSpeedPattern(r)
			}
		})
		if err != nil {
			t.Errorf("with %s: %v", setting, err)
		}
	}
}
