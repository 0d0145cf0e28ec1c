package meshes

import (
	"fmt"
	"hash/fnv"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
)

// draw is a series of named choices. The first option of each is the simplest, so leaving a choice out shrinks the draw.
type draw struct {
	seed    int               // of the choices that are not made yet; if it is 0, they take the first option
	choices map[string]string // those that have been made
	unusual map[string]bool   // of those, the ones that were asked for and are not the first option
}

func randomDraw(seed int) *draw { return &draw{seed, map[string]string{}, map[string]bool{}} }

// parseDraw reads what String wrote.
func parseDraw(text string) *draw {
	d := randomDraw(0)
	for _, choice := range strings.Fields(text) {
		name, option, _ := strings.Cut(choice, "=")
		d.choices[name] = option
	}
	return d
}

func (d *draw) String() string {
	var words []string
	for _, name := range slices.Sorted(maps.Keys(d.unusual)) {
		words = append(words, name+"="+d.choices[name])
	}
	return strings.Join(words, " ")
}

// numbers is a stream of its own for each name, so that a new choice changes no other.
func numbers(name string, seed int) *rand.Rand {
	hash := fnv.New64a()
	hash.Write([]byte(name))
	return rand.New(rand.NewPCG(hash.Sum64(), uint64(seed)))
}

// pick makes a choice, or repeats it. An option that is listed twice is twice as likely.
func pick[T any](d *draw, name string, options ...T) T {
	if _, made := d.choices[name]; !made && d.seed != 0 {
		d.choices[name] = fmt.Sprint(options[numbers(name, d.seed).IntN(len(options))])
	}
	i := slices.IndexFunc(options, func(option T) bool { return fmt.Sprint(option) == d.choices[name] })
	if i > 0 {
		d.unusual[name] = true
	}
	return options[max(i, 0)]
}

func (d *draw) flip(name string) bool { return pick(d, name, false, true) }

func (d *draw) seldom(name string) bool { return pick(d, name, false, false, false, true) }

// shrink leaves out every choice that a failure does not need.
func shrink(d *draw, failure error, try func(*draw) error) (*draw, error) {
	for before := ""; before != d.String(); {
		before = d.String()
		for _, name := range slices.Sorted(maps.Keys(d.unusual)) {
			simpler := parseDraw(d.String())
			delete(simpler.choices, name)
			if !d.unusual[name] {
				continue
			} else if err := try(simpler); err != nil {
				d, failure = simpler, err
			}
		}
	}
	return d, failure
}
