package chat

import (
	"errors"
	"fmt"
	"maps"
	"time"

	"github.com/ardanlabs/jinja"
)

// A template comes from a stranger, so a rendering has a budget. It is counted in bytes that are made or read, and grows with the conversation.
const (
	baseBudget       = 32 << 20
	budgetPerByte    = 64
	budgetPerMessage = 16 << 10
	valueCost        = 24
	stepCost         = 128
	maxRange         = 100_000 // as in Jinja's sandbox

	// The engine's own searches and comparisons are not counted, so a rendering of very many steps also has a time limit.
	untimedSteps = 2000
	timeLimit    = 20 * time.Second
)

var errBudget = errors.New("it does far more work than a chat template needs")

// A renderer holds the variables of a template, and what is left of one rendering's budget.
type renderer struct {
	variables map[string]jinja.Value
	now       time.Time

	marked     bool // generation blocks leave marks
	budget     int
	steps      int
	depth      int
	started    time.Time
	namespaces map[*jinja.Dict]bool
}

// arguments are those of a call. A filter's first is its input, and a method's its receiver.
type arguments struct {
	positional []jinja.Value
	named      map[string]jinja.Value
}

// get returns an argument that may be given by position or by name. It is undefined if it is absent.
func (a arguments) get(position int, name string) jinja.Value {
	if position < len(a.positional) {
		return a.positional[position]
	}
	return a.named[name]
}

func (a arguments) at(position int) jinja.Value { return a.get(position, "") }

// A function is called by a template. It reports a mistake by panicking, as the engine's accessors do for a value of the wrong type.
type function func(r *renderer, a arguments) jinja.Value

var functions = map[string]function{
	"_print":    func(r *renderer, a arguments) jinja.Value { return jinja.NewString(r.str(a.at(0))) },
	"_operator": func(r *renderer, a arguments) jinja.Value { return r.operator(a.at(0).AsString(), a.at(1), a.at(2)) },
	"_slice":    (*renderer).slice,
	"_step": func(r *renderer, _ arguments) jinja.Value {
		r.step()
		return jinja.Undefined()
	},
	"_hold": func(r *renderer, a arguments) jinja.Value { return r.hold(a.at(0)) },
	"_assign": func(r *renderer, a arguments) jinja.Value {
		if !r.isNamespace(a.at(0)) {
			panic(errors.New("only a namespace has attributes that can be set"))
		}
		r.weigh(a.at(2), 1)
		a.at(0).AsDict().Set(a.at(1).AsString(), a.at(2))
		return jinja.Undefined()
	},
	"_enter": func(r *renderer, a arguments) jinja.Value {
		if r.depth++; r.depth > maxNesting {
			panic(errors.New("its macros call each other too deeply"))
		}
		r.step()
		for _, v := range a.positional {
			r.hold(v)
		}
		return jinja.Undefined()
	},
	"_leave": func(r *renderer, _ arguments) jinja.Value {
		r.depth--
		return jinja.Undefined()
	},
	"_generation": func(r *renderer, a arguments) jinja.Value {
		if r.marked {
			return a.at(0)
		}
		return jinja.Undefined()
	},
	"namespace": func(r *renderer, a arguments) jinja.Value {
		namespace := jinja.NewDict()
		if a.at(0).IsDict() {
			a.named = a.at(0).AsDict().Data
		}
		for name, v := range a.named {
			r.weigh(v, 1)
			namespace.AsDict().Set(name, v)
		}
		r.namespaces[namespace.AsDict()] = true
		return namespace
	},
	"range": func(r *renderer, a arguments) jinja.Value {
		start, stop, step := integer(a.at(0), 0), integer(a.at(1), 0), integer(a.at(2), 1)
		if len(a.positional) == 1 {
			start, stop = 0, start
		}
		var items []jinja.Value
		for i := start; step >= 0 && i < stop || step < 0 && i > stop; i += step {
			if items = append(items, jinja.NewInt(int64(i))); len(items) > maxRange {
				panic(fmt.Errorf("a range has more than %d items", maxRange))
			}
		}
		r.spend(len(items) * valueCost)
		return jinja.NewList(items)
	},
	"strftime_now": func(r *renderer, a arguments) jinja.Value { return jinja.NewString(strftime(r.now, r.str(a.at(0)))) },
}

func newRenderer(variables map[string]jinja.Value, now time.Time) *renderer {
	r := &renderer{variables: maps.Clone(variables), now: now, namespaces: map[*jinja.Dict]bool{}}
	for prefix, table := range map[string]map[string]function{"": functions, "_filter_": filters, "_method_": methods} {
		for name, f := range table {
			r.variables[prefix+name] = jinja.NewCallable(name, func(positional []jinja.Value, named map[string]jinja.Value) (jinja.Value, error) {
				return f(r, arguments{positional, named}), nil
			})
		}
	}
	return r
}

// render runs a template that rewrite wrote, on a conversation of about size bytes.
func (r *renderer) render(template *jinja.Template, messages []jinja.Value, size int) (text string, err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("%v", p)
		}
	}()
	r.variables["messages"] = jinja.NewList(messages)
	r.budget, r.steps, r.depth, r.started = baseBudget+budgetPerByte*size+budgetPerMessage*len(messages), 0, 0, time.Now()
	clear(r.namespaces)
	return template.RenderValues(r.variables)
}

func (r *renderer) spend(cost int) {
	if r.budget -= cost; r.budget < 0 {
		panic(errBudget)
	}
}

// spendEach pays for n things before they are made.
func (r *renderer) spendEach(n, cost int) {
	if cost > 0 && n > r.budget/cost {
		panic(errBudget)
	}
	r.spend(max(n, 0) * cost)
}

func (r *renderer) step() {
	r.spend(stepCost)
	if r.steps++; r.steps > untimedSteps && time.Since(r.started) > timeLimit {
		panic(errBudget)
	}
}

func (r *renderer) isNamespace(v jinja.Value) bool { return v.IsDict() && r.namespaces[v.AsDict()] }

// hold pays for a value that gets a name, or for a new collection. A namespace's contents were paid for as they were set.
func (r *renderer) hold(v jinja.Value) jinja.Value {
	if !r.isNamespace(v) {
		r.weigh(v, 0)
	}
	return v
}

// weigh pays for all that a value refers to, however often, so that none can double for nothing. Only a namespace can change, and nothing
// may hold one, so no value is cyclic.
func (r *renderer) weigh(v jinja.Value, depth int) {
	r.spend(valueCost)
	switch {
	case depth > maxValueDepth:
		panic(errors.New("a value is nested too deeply"))
	case r.isNamespace(v):
		panic(errors.New("a namespace inside another value is not supported"))
	case v.IsString():
		r.spend(len(v.AsString()))
	case v.IsList():
		for _, item := range v.AsList().Items {
			r.weigh(item, depth+1)
		}
	case v.IsDict():
		for _, item := range v.AsDict().Data {
			r.weigh(item, depth+1)
		}
	}
}
