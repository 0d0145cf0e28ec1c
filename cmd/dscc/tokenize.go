package main

import (
	"bufio"
	"encoding/json"

	"github.com/spf13/cobra"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/hf"
	"github.com/dscc-dev/dscc/runtime/data"
)

func tokenizeCommand(c console) *cobra.Command {
	command := &cobra.Command{
		Use:     "tokenize MODEL --data FILE",
		Short:   "Print the tokens and labels that training would use",
		Example: "  dscc tokenize hf://HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl",
		Args:    oneModel("data"),
	}
	job := addJobFlags(command, c) // so that a job's own flags can be given as they are
	command.Flags().StringVar(&job.data, "data", "", "the samples: a `FILE` of JSON Lines, JSON, Parquet, CSV or text")
	command.RunE = func(*cobra.Command, []string) error {
		if !hf.IsModel(job.model) && job.reading.Text.Model == "" {
			return badinput.Errorf("%s has no config.json; give a Hugging Face model, whose tokenizer is to read the text", job.model)
		}
		job.reading.Text.Use, job.reading.Text.Packing = data.Inspection, false
		source, err := job.openData()
		if err != nil {
			return err
		}
		defer source.Close()
		if source.Lengths() == nil {
			return badinput.Errorf("%s holds tensors or tokens, and no text; train on it as it is", job.data)
		}
		out := bufio.NewWriter(c.out)
		lines := json.NewEncoder(out)
		for sample := range source.Samples() {
			if err := lines.Encode(sample); err != nil {
				return err
			}
		}
		return out.Flush()
	}
	return command
}
