package cuda

import (
	"strings"
	"testing"
)

func TestTargetIsTheRichestThatAllCardsRun(t *testing.T) {
	for c, want := range map[[3]int]string{ // two capabilities, and the driver
		{80, 80, 12040}: "sm_80", {86, 90, 12040}: "sm_80", {89, 90, 12040}: "sm_89", {90, 90, 12000}: "sm_90a", {100, 120, 12080}: "sm_89",
		{89, 89, 12020}: "sm_80", {90, 75, 12040}: "GPU 1", {80, 80, 11080}: "needs one for 12.0",
	} {
		got, err := Target([]Card{{Capability: c[0], Driver: c[2]}, {Ordinal: 1, Capability: c[1], Driver: c[2]}})
		if err == nil && got.SM != want || err != nil && (strings.HasPrefix(want, "sm_") || !strings.Contains(err.Error(), want)) {
			t.Errorf("for %v: got %v and the error %v, want %s", c, got, err, want)
		}
	}
}
