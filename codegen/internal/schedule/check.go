// Package schedule checks a kernel's schedule against a target's rules. Each target has its own rules,
// and its own choice of schedule, in its schedule.go.
package schedule

import (
	"fmt"
	"reflect"
	"strings"

	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// Checker is a schedule that rules are applied to. A rule takes a pointer to one of its fields.
type Checker struct {
	program.KernelSchedule
	checked map[any]bool
}

// Check calls [ir.Fail] if s breaks one of some rules, or sets a field that no rule mentions.
func Check(s program.KernelSchedule, rules func(c *Checker)) {
	c := &Checker{s, map[any]bool{}}
	rules(c)
	fields := reflect.ValueOf(&c.KernelSchedule).Elem()
	for i := range fields.NumField() {
		field := fields.Field(i).Addr().Interface()
		c.Require(field, c.checked[field] || fields.Field(i).IsZero(), "left out, for this kernel has no such choice")
	}
}

// Require refuses a field unless ok. The format says what the field must be.
func (c *Checker) Require(field any, ok bool, format string, args ...any) {
	c.checked[field] = true
	fields := reflect.ValueOf(&c.KernelSchedule).Elem()
	for i := 0; !ok && i < fields.NumField(); i++ {
		if fields.Field(i).Addr().Interface() == field {
			name, _, _ := strings.Cut(fields.Type().Field(i).Tag.Get("json"), ",")
			ir.Fail("%s is %v in its schedule, and must be %s", name, fields.Field(i), fmt.Sprintf(format, args...))
		}
	}
}

// Multiple requires a positive multiple of unit, no larger than the first that reaches limit.
func (c *Checker) Multiple(field *int, unit, limit int) {
	most := (limit + unit - 1) / unit * unit
	if unit == 1 {
		c.Require(field, 1 <= *field && *field <= most, "from 1 to %d", most)
	}
	c.Require(field, unit <= *field && *field <= most && *field%unit == 0, "a multiple of %d from %[1]d to %d", unit, most)
}

// PowerOfTwo requires one in a range.
func (c *Checker) PowerOfTwo(field *int, least, most int) {
	if least == most {
		c.Require(field, *field == least, "%d", least)
	}
	c.Require(field, least <= *field && *field <= most && *field&(*field-1) == 0, "a power of two from %d to %d", least, most)
}
