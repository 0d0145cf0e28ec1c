// Package migrate brings what an older release stored up to the current format. Every migration is here.
//
// That of a manifest rewrites plain JSON, and uses none of the types that it ends up in, so that no later
// change to those can break it. A model's IR text needs none: each version of it is a subset of the next.
package migrate

import (
	"bytes"
	"encoding/json"
)

// object is a JSON object whose numbers are [json.Number], so that large offsets stay exact.
type object map[string]any

// step brings a document from one version to the next.
type step func(object)

// upgrade applies the steps that a version lacks. The first leaves version 1.
func upgrade(steps []step, version int, text []byte) ([]byte, error) {
	if version > len(steps) {
		return text, nil
	}
	document, decoder := object{}, json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	if err := decoder.Decode(&document); err != nil {
		return nil, err
	}
	for _, next := range steps[max(version, 1)-1:] {
		next(document)
	}
	return json.Marshal(document)
}

// These give a zero for what is missing or of another type. Whoever reads the result validates it.

func (o object) object(key string) object {
	if inner, ok := o[key].(map[string]any); ok {
		return inner
	}
	return object{}
}

func (o object) objects(key string) (all []object) {
	list, _ := o[key].([]any)
	for _, item := range list {
		if inner, ok := item.(map[string]any); ok {
			all = append(all, inner)
		}
	}
	return all
}

func (o object) text(key string) string {
	text, _ := o[key].(string)
	return text
}

func (o object) number(key string) int {
	number, _ := o[key].(json.Number)
	n, _ := number.Int64()
	return int(n)
}

func (o object) rename(from, to string) {
	if value, ok := o[from]; ok {
		delete(o, from)
		o[to] = value
	}
}
