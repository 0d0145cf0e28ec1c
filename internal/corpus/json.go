package corpus

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
)

// jsonRecords streams values that follow one another, and the elements of any that is an array.
func (r *reader) jsonRecords() records {
	return recordsOf(func(emit func(record) bool) error {
		t := &tape{text: r.text()}
		decoder, arrayLine := json.NewDecoder(t), 0
		for {
			more := decoder.More()
			t.advance(decoder.InputOffset())
			var row json.RawMessage
			var err error
			bracket := !more || arrayLine == 0 && bytes.HasPrefix(bytes.TrimSpace(t.ahead.Bytes()), []byte("["))
			if bracket {
				_, err = decoder.Token()
			} else {
				err = decoder.Decode(&row)
			}
			switch line := t.nextLine(", \t\n"); {
			case errors.Is(err, io.EOF) && arrayLine == 0:
				return nil
			case errors.Is(err, io.EOF):
				return fmt.Errorf("the array that line %d opens is not closed; the file may be cut short", arrayLine)
			case errors.Is(err, io.ErrUnexpectedEOF):
				return fmt.Errorf("line %d: the file ends inside this row; complete the row, or remove it", line)
			case errors.Is(err, errLongRow):
				return fmt.Errorf("line %d: %w", line, err)
			case err != nil:
				return fmt.Errorf("line %d: the row is not valid JSON (%w); correct it, or remove it", line, err)
			case bracket && more:
				arrayLine = line
			case bracket:
				arrayLine = 0
			case !emit(record{line, row}):
				return nil
			}
		}
	})
}
