package profile

import (
	"encoding/json"
	"fmt"
	"io"
	"time"
)

// traceEvent is an entry in Chrome's trace format. Its times are in microseconds.
type traceEvent struct {
	Name     string            `json:"name"`
	Category string            `json:"cat,omitempty"`
	Phase    string            `json:"ph"`
	Process  int               `json:"pid"`
	Thread   int               `json:"tid"`
	ID       string            `json:"id,omitempty"`
	Time     float64           `json:"ts"`
	Duration float64           `json:"dur,omitempty"`
	Args     map[string]string `json:"args,omitempty"`
}

// WriteTrace writes a Chrome trace, which Perfetto opens too. Each rank is a process.
func (p *Profile) WriteTrace(w io.Writer) error {
	microseconds := func(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }
	entries := []traceEvent{}
	for _, t := range p.tracks {
		entries = append(entries, traceEvent{Name: "process_name", Phase: "M", Process: t.rank, Args: map[string]string{"name": fmt.Sprint("rank ", t.rank)}})
		for i, e := range t.events {
			entry := traceEvent{Name: e.name, Phase: "X", Process: t.rank, Time: microseconds(e.begin.Sub(p.origin)), Duration: microseconds(e.end.Sub(e.begin))}
			switch e.lane {
			case computing:
				entry.Category, entry.Args = "kernel", map[string]string{"module": e.scope}
			case waiting:
				entry.Category, entry.Name = "wait", "wait for "+e.name
			case inFlight: // these overlap, so each is a pair of asynchronous events
				entry.Category, entry.Phase, entry.ID, entry.Duration = "collective", "b", fmt.Sprint(t.rank, ".", i), 0
				entries = append(entries, entry)
				entry.Phase, entry.Time = "e", microseconds(e.end.Sub(p.origin))
			}
			entries = append(entries, entry)
		}
	}
	return json.NewEncoder(w).Encode(map[string]any{"traceEvents": entries})
}
