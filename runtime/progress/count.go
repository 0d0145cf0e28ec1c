package progress

import (
	"fmt"
	"time"
)

// Count shows how far a pass over some items has come. Where there is no bar, only a long pass prints anything.
func (d *Display) Count(done, total int, unit string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.shown.IsZero() {
		d.shown = time.Now()
	}
	d.total = max(total, 1)
	switch status, silence := fmt.Sprintf("%d/%d %s", done, total, unit), time.Since(d.shown); {
	case d.width != nil && silence >= redrawInterval:
		d.draw(d.withBar(done, status))
	case d.width == nil && silence >= quietInterval:
		d.print(status)
	default:
		return
	}
	d.shown = time.Now()
}
