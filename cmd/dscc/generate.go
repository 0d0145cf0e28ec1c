package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/chat"
	"github.com/dscc-dev/dscc/internal/generate"
	"github.com/dscc-dev/dscc/internal/tokenizer"
)

// generation is one run of generate.
type generation struct {
	console
	job            *jobFlags
	options        generate.Options
	prompt, system string
	chat, asJSON   bool
}

func generateCommand(c console) *cobra.Command {
	command := &cobra.Command{
		Use:     "generate MODEL --prompt TEXT",
		Short:   "Continue a prompt, or answer it, with a language model",
		Example: `  dscc generate hf://HuggingFaceTB/SmolLM2-135M-Instruct --adapter adapter --chat --prompt "Hello"`,
		Args:    oneModel("prompt"),
	}
	g := &generation{console: c}
	flags, settings := command.Flags(), &g.options.Settings
	flags.StringVar(&g.prompt, "prompt", "", "the `TEXT` to continue")
	flags.BoolVar(&g.chat, "chat", false, "answer the prompt as a user's message, through the model's chat template")
	flags.StringVar(&g.system, "system", "", "the `TEXT` of a system message; implies --chat")
	flags.Var(optional("N", &settings.MaxNewTokens, strconv.Atoi), "max-new-tokens", fmt.Sprintf("where to stop (default: the model's, or %d)", generate.DefaultNewTokens))
	flags.Var(optional("T", &settings.Temperature, parseFloat), "temperature", "0 takes the likeliest token, and more samples (default: the model's, or 0)")
	flags.Var(optional("N", &settings.TopK, strconv.Atoi), "top-k", "sample from the N likeliest tokens, or with 0 from all (default: the model's, or 50)")
	flags.Var(optional("P", &settings.TopP, parseFloat), "top-p", "sample from the fewest tokens that have this probability together (default: the model's, or 1)")
	flags.Var(optional("P", &settings.MinP, parseFloat), "min-p", "sample from the tokens with this share of the likeliest's probability (default: the model's, or 0)")
	flags.Var(optional("X", &settings.RepetitionPenalty, parseFloat), "repetition-penalty", "above 1, makes earlier tokens less likely (default: the model's, or 1)")
	flags.Uint64Var(&g.options.Seed, "seed", 0, "the `N` that sampling starts from")
	flags.BoolVar(&g.asJSON, "json", false, "write the new tokens and their text as JSON, at the end")
	flags.Var(positive(&g.options.Threads), "threads", "threads (default: one for each core)")

	// Of a job's flags, most are about training.
	job := &cobra.Command{}
	g.job = addJobFlags(job, c)
	g.job.addWeightsFlags(job, "use")
	g.job.addDeviceFlag(job)
	job.Flags().VisitAll(func(f *pflag.Flag) {
		if slices.Contains([]string{"adapter", "weights", "allow-mismatch", "set", "memory-limit", "target", "device"}, f.Name) {
			flags.AddFlag(f)
		}
	})
	flags.SortFlags, command.PreRun = false, job.PreRun
	command.RunE = func(command *cobra.Command, _ []string) error { return g.run(command.Context()) }
	return command
}

func parseFloat(text string) (float64, error) { return strconv.ParseFloat(text, 64) }

// optional is a flag for a number that stays nil unless it is given.
func optional[T int | float64](placeholder string, to **T, parse func(string) (T, error)) parsed {
	return parsed{placeholder, func(text string) error {
		x, err := parse(text)
		*to = &x
		return errors.Unwrap(err)
	}}
}

func (g *generation) run(ctx context.Context) error {
	model, err := generate.Open(g.job.model)
	if err != nil {
		return err
	}
	tok, err := tokenizer.Load(g.job.model)
	if err != nil {
		return err
	}
	prompt, err := g.encodePrompt(tok)
	if err != nil {
		return err
	}
	stream, out := tok.NewStream(prompt...), g.out
	if g.chat { // an answer is a text of its own
		stream = tok.NewStream()
	}
	if g.asJSON {
		out = io.Discard
	}
	started, first := time.Now(), time.Time{}
	g.options.Job, g.options.Weights = g.job.Job, g.job.weights
	g.options.OnToken = func(id int32) error {
		if first.IsZero() {
			first = time.Now()
		}
		if tok.IsSpecial(id) || slices.Contains(g.options.Ends, id) {
			return nil
		}
		_, err := io.WriteString(out, withoutEscapes(stream.Next(id)))
		return err
	}
	ctx, release := interruptible(ctx, nil)
	defer release()
	tokens, err := generate.Run(ctx, model, prompt, g.options)
	if err != nil && errors.Is(context.Cause(ctx), errInterrupted) {
		err = errInterrupted
	}
	if len(tokens) == 0 {
		return err
	}
	ended := slices.Contains(g.options.Ends, tokens[len(tokens)-1])
	_, failed := fmt.Fprintln(out, withoutEscapes(stream.Flush()))
	if g.asJSON {
		failed = json.NewEncoder(g.out).Encode(struct {
			Tokens []int32 `json:"tokens"`
			Text   string  `json:"text"`
			Ended  bool    `json:"ended"`
		}{tokens, tok.Decode(slices.DeleteFunc(slices.Clone(tokens), func(id int32) bool { return slices.Contains(g.options.Ends, id) }), true), ended})
	}
	if err == nil && failed == nil {
		g.say("%s", describeGeneration(len(tokens), first.Sub(started), time.Since(first), ended, len(prompt)+len(tokens) == model.MaxLength()))
	}
	return cmp.Or(err, failed)
}

// encodePrompt also finds the tokens that end the text.
func (g *generation) encodePrompt(tok *tokenizer.Tokenizer) (ids []int32, err error) {
	if !utf8.ValidString(g.prompt) || !utf8.ValidString(g.system) {
		return nil, badinput.Errorf("the prompt is not UTF-8; convert it, as iconv does")
	}
	if g.chat = g.chat || g.system != ""; !g.chat {
		for _, token := range tok.Encode(g.prompt) {
			ids = append(ids, token.ID)
		}
		ids, _ = tok.WithSpecials(ids, nil)
		g.options.Ends, err = chat.EndTokens(g.job.model, tok)
		return ids, err
	}
	template, err := chat.Load(g.job.model, tok)
	if errors.Is(err, chat.ErrNoTemplate) {
		return nil, fmt.Errorf("%w. Without --chat and --system, it continues the prompt as plain text", err)
	} else if err != nil {
		return nil, err
	}
	var c chat.Conversation
	if g.system != "" {
		c.Messages = append(c.Messages, chat.Message("system", g.system))
	}
	c.Messages, g.options.Ends = append(c.Messages, chat.Message("user", g.prompt)), template.Ends()
	return template.Prompt(c)
}

// withoutEscapes keeps a model from writing the control characters that command a terminal.
func withoutEscapes(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) && !unicode.IsSpace(r) {
			return unicode.ReplacementChar
		}
		return r
	}, text)
}

func describeGeneration(tokens int, first, rest time.Duration, ended, full bool) string {
	text := fmt.Sprintf("%s, the first after %.1f s", count(tokens, "token", "tokens"), first.Seconds())
	if tokens > 1 {
		text += fmt.Sprintf(" and then %.0f a second", float64(tokens-1)/rest.Seconds())
	}
	switch {
	case ended:
		return text
	case full:
		return text + "; the text is cut short, since the model's context is full"
	}
	return text + "; the text is cut short, and --max-new-tokens allows more"
}
