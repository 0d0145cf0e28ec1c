package train

import (
	"time"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/runtime"
)

// One step's loss says as much about its batch as about the model, so a summary gives the mean over a tenth of the steps, within these bounds.
const (
	shortestWindow = 5
	longestWindow  = 100
)

// Course is how the steps of one run went. A resumed run's covers only its own.
type Course struct {
	Steps    int
	Samples  int
	Tokens   int           // 0 unless the model is a language model
	Duration time.Duration // without evaluations and checkpoints

	// Start and End are the training loss and its metrics, over the first and the last Window steps that had a finite loss.
	Start, End Evaluation
	Window     int
}

// course collects a [Course].
type course struct {
	Course
	first, last [longestWindow]runtime.Tally // the latter is a ring
	finite      int                          // steps with such a loss
}

func (c *course) add(s *Step) {
	c.Steps, c.Samples, c.Tokens, c.Duration = c.Steps+1, c.Samples+s.Samples, c.Tokens+s.Tokens, c.Duration+s.Duration
	if !driver.IsFinite(s.Loss) {
		return
	}
	t := runtime.Tally{Sum: s.Loss * float64(s.Samples), Count: float64(s.Samples), Correct: s.Accuracy * float64(s.Graded), Graded: float64(s.Graded)}
	if c.last[c.finite%longestWindow] = t; c.finite < longestWindow {
		c.first[c.finite] = t
	}
	c.finite++
}

func (c *course) summary(engine *runtime.Engine) Course {
	result := c.Course
	if c.finite == 0 {
		return result
	}
	result.Window = min(max(c.finite/10, shortestWindow), longestWindow, max(c.finite/2, 1))
	var start, end runtime.Tally
	for i := range result.Window {
		start, end = start.Add(c.first[i]), end.Add(c.last[(c.finite-1-i)%longestWindow])
	}
	result.Start, result.End = evaluationOf(engine, start, int(start.Count)), evaluationOf(engine, end, int(end.Count))
	return result
}
