package config

import (
	"fmt"
	"regexp"

	"github.com/dscc-dev/dscc/passes/strategy"
)

const (
	keyLoRA        = "dscc.lora"
	keyLoRARank    = keyLoRA + ".r"
	keyLoRAAlpha   = keyLoRA + ".lora_alpha"
	keyLoRADropout = keyLoRA + ".lora_dropout"
	keyLoRATargets = keyLoRA + ".target_modules"
	keyLoRAWhole   = keyLoRA + ".modules_to_save"
	keyRSLoRA      = keyLoRA + ".use_rslora"
	keyFrozenDType = "dscc.frozen_dtype"
)

var modulePath = regexp.MustCompile(`^[\w./]+$`)

// moduleNames is PEFT's target_modules: a list of names, or one regular expression. A lone name is a list of one.
var moduleNames = kind{want: words.want + `, a regular expression or "all-linear"`, example: words.example, convert: func(value any) (any, bool) {
	switch text, isText := value.(string); {
	case text == "all-linear":
		return []string(nil), true
	case isText && !modulePath.MatchString(text):
		return text, isName(text)
	}
	return words.convert(value)
}}

func (r resolver) lora() (strategy.LoRA, error) {
	if !r.stated(keyLoRARank) {
		for _, key := range []string{keyLoRAAlpha, keyLoRADropout, keyLoRATargets, keyLoRAWhole, keyRSLoRA} {
			if r.stated(key) {
				return strategy.LoRA{}, fmt.Errorf("%s is for a new adapter, which needs a rank; set %s", key, keyLoRARank)
			}
		}
		return strategy.LoRA{}, nil
	}
	rank := get(r.values, keyLoRARank, 0)
	return strategy.LoRA{
		Rank: rank, Alpha: get(r.values, keyLoRAAlpha, 2*float64(rank)), RankStabilized: get(r.values, keyRSLoRA, false),
		Dropout: get(r.values, keyLoRADropout, 0.0), Whole: get[[]string](r.values, keyLoRAWhole, nil),
		Targets: get[[]string](r.values, keyLoRATargets, nil), Pattern: get(r.values, keyLoRATargets, ""),
	}, nil
}

func loraObject(l strategy.LoRA) object {
	o := object{"r": l.Rank, "lora_alpha": l.Alpha, "lora_dropout": l.Dropout, "use_rslora": l.RankStabilized}
	if l.Pattern != "" {
		o["target_modules"] = l.Pattern
	} else if l.Targets != nil {
		o["target_modules"] = l.Targets
	}
	if l.Whole != nil {
		o["modules_to_save"] = l.Whole
	}
	return o
}
