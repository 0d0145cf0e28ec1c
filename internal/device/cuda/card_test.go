package cuda

import (
	"strings"
	"testing"
)

func TestTargetIsTheRichestThatAllCardsRun(t *testing.T) {
	for capabilities, want := range map[[2]int]string{
		{80, 80}: "sm_80", {86, 90}: "sm_80", {89, 90}: "sm_89", {90, 90}: "sm_90a", {100, 120}: "sm_89", {90, 75}: "GPU 1",
	} {
		got, err := Target([]Card{{Capability: capabilities[0]}, {Ordinal: 1, Capability: capabilities[1]}})
		if err == nil && got.SM != want || err != nil && !strings.HasPrefix(err.Error(), want) {
			t.Errorf("for %v: got %v and the error %v, want %s", capabilities, got, err, want)
		}
	}
}
