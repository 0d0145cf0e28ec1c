package config

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/hjson/hjson-go/v4"

	"github.com/dscc-dev/dscc/passes/strategy"
)

const groupExample = `{"params": ["*.bias"], "weight_decay": 0}`

// groupKeys is the table of keys inside one parameter group.
var groupKeys = map[string]kind{"params": words, "weight_decay": quantity, "lr_scale": quantity}

func readGroups(value any) ([]strategy.Group, error) {
	list, ok := value.([]any)
	if !ok {
		return nil, fmt.Errorf("%s is %s; it must be a list, such as [%s]", keyGroups, show(value), groupExample)
	}
	var groups []strategy.Group
	for i, item := range list {
		g, err := readGroup(fmt.Sprintf("%s[%d]", keyGroups, i), item)
		if err != nil {
			return nil, err
		}
		groups = append(groups, g)
	}
	return groups, nil
}

func readGroup(path string, item any) (strategy.Group, error) {
	g := strategy.Group{LRScale: 1}
	members, ok := item.(*hjson.OrderedMap)
	if !ok {
		return g, fmt.Errorf("%s is %s; it must be an object, such as %s", path, show(item), groupExample)
	}
	for _, name := range members.Keys {
		written := members.Map[name]
		if written == nil || isComment(name) {
			continue
		}
		k, known := groupKeys[name]
		if !known {
			return g, unknownInGroup(path, name)
		}
		value, ok := k.convert(written)
		if !ok {
			return g, fmt.Errorf("%s.%s is %s; it must be %s", path, name, show(written), k.want)
		}
		switch x, _ := value.(float64); name {
		case "params":
			g.Params = value.([]string)
		case "weight_decay":
			g.WeightDecay = &x
		case "lr_scale":
			g.LRScale = x
		}
	}
	if len(g.Params) == 0 {
		return g, fmt.Errorf("%s names no parameters; give it globs, as in %s", path, groupExample)
	}
	return g, nil
}

func unknownInGroup(path, name string) error {
	names := slices.Sorted(maps.Keys(groupKeys))
	if near := nearest(name, names); near != "" {
		return fmt.Errorf(`unknown key "%s" in %s; did you mean %q?`, printable(name), path, near)
	}
	return fmt.Errorf(`unknown key "%s" in %s; a group has %s`, printable(name), path, strings.Join(names, ", "))
}
