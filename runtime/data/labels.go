package data

import (
	"fmt"
	"regexp"
	"slices"

	"github.com/dscc-dev/dscc/internal/option"
	"github.com/dscc-dev/dscc/internal/program"
	"github.com/dscc-dev/dscc/ir"
)

// This file settles a language model's labels: whether the tokens may stand in for them, and which of them are padding.

const decoderTokens = "decoder_input_ids"

// maskFor names the mask that marks the padding among a model's labels.
func maskFor(inputs []program.Tensor) string {
	if hasInput(inputs, decoderTokens) {
		return "decoder_" + maskInput
	}
	return maskInput
}

// defaultsToTokens is false where an input's default is not what the model predicts, such as an encoder's tokens.
func defaultsToTokens(in program.Tensor, inputs []program.Tensor) bool {
	return in.Default != "" && implied[in.Default] == nil && (in.Default == decoderTokens || !hasInput(inputs, decoderTokens))
}

// settleLabels leaves the padding out of labels that are the tokens, by default or as a copy, as transformers' collator
// does, and out of labels that have only a filler there. Any others are the user's own choice, or are not what the mask
// is for. It takes a mask that it reads out of unread.
func (n *named) settleLabels(feeds []feed, inputs []program.Tensor, unread arrays) error {
	maskName := n.nameFor(maskFor(inputs))
	for i := range feeds {
		f := &feeds[i]
		if !isLabels(f.in) || !f.in.DType.IsInt() || len(squeeze(f.data.shape)) < 2 {
			continue
		}
		byDefault := n.tensors[n.nameFor(f.in.Name)] == nil
		if byDefault {
			if err := n.checkDefault(f, maskName, unread); err != nil {
				return err
			}
		}
		mask := n.tensors[maskName]
		if mask == nil {
			continue
		}
		switch padded, err := countPadding(f, mask); {
		case err != nil && byDefault:
			return fmt.Errorf("tensor %q does not show which tokens are padding: %w; save %q with %d on the padding, or to count every token, add %v %s",
				maskName, err, f.in.Name, ir.IgnoreLabel, option.Label, n.nameFor(f.in.Default))
		case byDefault:
			f.mask = mask
			delete(unread, maskName)
		case padded == 0:
		case f.in.Labels && slices.ContainsFunc(feeds, func(tokens feed) bool { return !isLabels(tokens.in) && sameValues(tokens.data, f.data) }):
			f.mask = mask
			delete(unread, maskName)
			n.warn("%s is a copy of the tokens, padding included; the %d labels where %q is 0 do not count", f.name, padded, maskName)
		case f.in.Labels && padded > 1 && isFiller(f.data, mask):
			f.mask = mask
			delete(unread, maskName)
			n.warn("%s has one same label wherever %q is 0; those %d are padding, and do not count", f.name, maskName, padded)
		default:
			n.warn("%s has %d labels other than %d where %q is 0, and the loss gets them as they are", f.name, padded, ir.IgnoreLabel, maskName)
		}
	}
	return nil
}

// countPadding counts the labels that are not ignored, though a mask is 0 there.
func countPadding(labels *feed, mask *array) (padded int, err error) {
	if !sameShape(mask, labels.data) {
		return 0, fmt.Errorf("it is %v, and they are %v", mask, labels.data)
	} else if err := mask.ready(); err != nil {
		return 0, err
	}
	for i := range mask.shape.Size() {
		if x := mask.float(i); !(x >= 0) { // in an additive mask, 0 marks a real token
			return 0, fmt.Errorf("it holds %g, and only ones and zeros would", x)
		} else if x == 0 && labels.data.float(i) != ir.IgnoreLabel {
			padded++
		}
	}
	return padded, nil
}

// isFiller reports whether labels hold one value wherever a mask is 0.
func isFiller(labels, mask *array) bool {
	first := -1
	for i := range mask.shape.Size() {
		switch {
		case mask.float(i) != 0:
		case first < 0:
			first = i
		case labels.float(i) != labels.float(first):
			return false
		}
	}
	return true
}

var (
	labelsWord = regexp.MustCompile(`(?i)^(y|(l[abel]{3,4}|lbl|tgt|target)s?([-_ ]?ids)?)$|^(lm_|next_)(labels|targets)$`)
	maskWord   = regexp.MustCompile(`(?i)mask|(^|_)pad`)
	// annotation matches what tokenizers and data sets record for each token, and no loss reads.
	annotation = regexp.MustCompile(`(?i)^(((token_type|type|position|segment|word|doc|document|sample|seq|sequence)_)?ids?|positions|special_tokens_mask)$`)
)

// checkDefault refuses to take the tokens for labels while another tensor may be the labels, or say which of them count,
// or while they are padded and nothing says where.
func (n *named) checkDefault(labels *feed, mask string, unread arrays) error {
	tokens := n.nameFor(labels.in.Default)
	for _, name := range n.names() {
		a := n.tensors[name]
		switch isMask := maskWord.MatchString(name); {
		case name == mask || name == tokens || annotation.MatchString(name):
		case isMask && n.tensors[mask] == nil && marksSome(a, labels):
			return fmt.Errorf("tensor %q may mark padding, and there is no %q; if it is 0 on the padding, add %v %s=%s, or to count every token, add %v %s",
				name, mask, option.Input, mask, name, option.Label, tokens)
		case unread[name] == nil:
		case isMask && marksSome(a, labels):
			return fmt.Errorf("nothing reads tensor %q, which may say which tokens count; save %q with %d for those that do not, or to count all but the padding, add %v %s",
				name, labels.in.Name, ir.IgnoreLabel, option.Label, tokens)
		case !isMask && (labelsWord.MatchString(name) || couldFeed(a, labels)) && !sameValues(a, labels.data):
			return fmt.Errorf("there is no tensor %q, and nothing reads tensor %q; if that holds the labels, add %v %s, or to predict the tokens themselves, add %v %s",
				labels.in.Name, name, option.Label, name, option.Label, tokens)
		}
	}
	if n.tensors[mask] != nil {
		return nil
	} else if pad, found := findPadToken(labels.data); found {
		return fmt.Errorf("%s seems to be padded with token %d, and there is no %q; save one that is 0 on the padding, or to count every token, add %v %s",
			labels.name, pad, mask, option.Label, tokens)
	}
	return nil
}

// marksSome reports whether a has an element for each label, and tells some from others.
func marksSome(a *array, labels *feed) bool {
	if !sameShape(a, labels.data) || a.ready() != nil {
		return false
	}
	for i := range a.shape.Size() {
		if a.float(i) != a.float(0) {
			return true
		}
	}
	return false
}

// couldFeed reports whether a has the shape and the values of labels. Any negative number may be meant to be ignored.
func couldFeed(a *array, labels *feed) bool {
	if !marksSome(a, labels) {
		return false
	}
	legal := rangeOf(labels.in)
	for i := range a.shape.Size() {
		if x, whole := a.whole(i); !whole || x > legal.hi {
			return false
		}
	}
	return true
}

// squeeze drops the axes of 1 after the first.
func squeeze(shape ir.Shape) (kept ir.Shape) {
	for axis, n := range shape {
		if axis == 0 || n != 1 {
			kept = append(kept, n)
		}
	}
	return kept
}

func sameShape(a, b *array) bool { return squeeze(a.shape).Equal(squeeze(b.shape)) }

func sameValues(a, b *array) bool {
	if !sameShape(a, b) || a.ready() != nil {
		return false
	}
	for i := 0; a != b && i < a.shape.Size(); i++ {
		if a.float(i) != b.float(i) {
			return false
		}
	}
	return true
}
