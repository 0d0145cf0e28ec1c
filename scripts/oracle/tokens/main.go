// Tokens runs dscc's tokenizer for scripts/oracle/token_ids.py. It reads a JSON string from each line, and prints a JSON object for it.
//
//	tokens FOLDER SECOND
//
// SECOND is the text that each is paired with.
package main

import (
	"bufio"
	"encoding/json"
	"log"
	"os"

	"github.com/dscc-dev/dscc/internal/tokenizer"
)

func main() {
	t, err := tokenizer.Load(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	var second []int32
	for _, token := range t.Encode(os.Args[2]) {
		second = append(second, token.ID)
	}
	out := bufio.NewWriter(os.Stdout)
	defer out.Flush()
	for in := json.NewDecoder(os.Stdin); in.More(); {
		var text string
		if err := in.Decode(&text); err != nil {
			log.Fatal(err)
		}
		ids, streamed, stream := []int32{}, "", t.NewStream()
		for _, token := range t.Encode(text) {
			ids = append(ids, token.ID)
			streamed += stream.Next(token.ID)
		}
		single, _ := t.WithSpecials(ids, nil)
		pair, types := t.WithSpecials(ids, second)
		err := json.NewEncoder(out).Encode(map[string]any{
			"ids": ids, "single": append([]int32{}, single...), "pair": pair, "types": types,
			"text": t.Decode(ids, false), "skipped": t.Decode(single, true), "streamed": streamed + stream.Flush(),
		})
		if err != nil {
			log.Fatal(err)
		}
	}
}
