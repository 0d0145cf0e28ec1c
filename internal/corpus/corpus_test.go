package corpus

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/parquet-go/parquet-go"
	"golang.org/x/text/encoding/unicode"

	"github.com/dscc-dev/dscc/internal/testing/tinytext"
	"github.com/dscc-dev/dscc/internal/tokenizer"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// reading is a file with its options, and what should come of it.
type reading struct {
	format  Format
	content string
	options Options
	table   Table

	want    []string // the samples, with brackets around the tokens that count, and = before a class
	notices []string // phrases of the notices, or of the error if no sample is wanted
}

func (r reading) read(t testing.TB, model string) (c *Corpus, said string, err error) {
	r.options.Model = model
	c, err = Read([]File{{"samples", r.format, []byte(r.content)}}, r.options, r.table, func(format string, args ...any) {
		said += fmt.Sprintf(format+"\n", args...)
	})
	if err != nil {
		return nil, err.Error(), err
	}
	t.Cleanup(func() { check(t, c.Close()) })
	return c, said, nil
}

// spell writes a special token as ‹name›, to tell it from the same characters as text.
func spell(tok *tokenizer.Tokenizer, c *Corpus, sample int32) string {
	var text strings.Builder
	for _, token := range c.Sample(sample) {
		word := tok.Decode([]int32{token.ID()}, false)
		if tok.IsSpecial(token.ID()) {
			word = "‹" + strings.Trim(word, "<>") + "›"
		}
		if token.Counts() || token.Type() == 1 {
			word = "⟦" + word + "⟧"
		}
		text.WriteString(word)
	}
	if c.Labelled() {
		fmt.Fprintf(&text, "=%d:%s", c.Class(sample), c.Classes[c.Class(sample)])
	}
	return strings.NewReplacer("⟧⟦", "", "⟦", "[", "⟧", "]").Replace(text.String())
}

func checkAll(t *testing.T, model string, cases map[string]reading) {
	tok, err := tokenizer.Load(model)
	check(t, err)
	for name, r := range cases {
		t.Run(name, func(t *testing.T) {
			c, said, err := r.read(t, model)
			var got []string
			for i := 0; err == nil && i < c.Len(); i++ {
				got = append(got, spell(tok, c, int32(i)))
			}
			if diff := cmp.Diff(r.want, got); diff != "" {
				t.Errorf("%s\n%s", said, diff)
			}
			for _, phrase := range r.notices {
				if !strings.Contains(said, phrase) {
					t.Errorf("want %q in: %s", phrase, said)
				}
			}
		})
	}
}

func lines(rows ...string) string { return strings.Join(rows, "\n") + "\n" }

func of(texts ...string) []string { return texts }

const (
	hello     = `{"messages":[{"role":"user","content":"Hi"},{"role":"assistant","content":"Yo"}]}`
	helloText = "‹s›user:Hi‹end›\nassistant:[Yo‹end›]\n"
)

func TestShapes(t *testing.T) {
	row := func(content string, want ...string) reading {
		return reading{format: JSON, content: content, want: want}
	}
	checkAll(t, tinytext.Decoder(t, tinytext.Template), map[string]reading{
		"messages": row(hello, helloText),
		"ShareGPT": row(`{"conversations":[{"from":"human","value":"Hi"},{"from":"gpt","value":"Yo"}]}`, helloText),
		"parts":    row(`{"messages":[{"role":"User","content":[{"type":"text","text":"H"},{"type":"text","text":"i"}]},{"role":"assistant","content":"Yo"}]}`, helloText),
		"Alpaca":   row(`{"instruction":"Hi","input":"","output":"Yo","text":"not this"}`, helloText),
		"Alpaca with all": row(`{"system":"S","history":[["p","q"]],"instruction":"Add","input":"1 2","output":3}`,
			"‹s›system:S‹end›\nuser:p‹end›\nassistant:[q‹end›]\nuser:Add\n\n1 2‹end›\nassistant:[3‹end›]\n"),
		"tools": row(`{"tools":"[{\"z\":1,\"a\":2}]","conversations":[{"from":"human","value":"Hi"},{"from":"function_call","value":"{\"name\":\"f\"}"},{"from":"observation","value":"7"}]}`,
			"‹s›tools:[{\"z\": 1, \"a\": 2}]\nuser:Hi‹end›\nassistant:[{\"name\": \"f\"}‹end›]\ntool:7‹end›\n"),
		"weight": row(`{"messages":[{"role":"user","content":"p"},{"role":"assistant","content":"q","weight":0},{"role":"user","content":"r"},{"role":"assistant","content":"s"}]}`,
			"‹s›user:p‹end›\nassistant:q‹end›\nuser:r‹end›\nassistant:[s‹end›]\n"),
		"completion": row(`{"prompt":"Is it? ","completion":"yes"}`, "‹s›Is it?[ yes‹/s›]"),
		"completion of a chat": row(`{"prompt":[{"role":"user","content":"p"},{"role":"assistant","content":"q"},{"role":"user","content":"r"}],"completion":[{"role":"assistant","content":"s"}]}`,
			"‹s›user:p‹end›\nassistant:q‹end›\nuser:r‹end›\nassistant:[s‹end›]\n"),
		"text":           row(`{"text":"One."}`, "[‹s›One.‹/s›]"),
		"joined shapes":  row(`{"messages":null,"prompt":null,"completion":null,"text":"One."}`, "[‹s›One.‹/s›]"),
		"typed in chats": row(`{"messages":[{"role":"user","content":"<end>"},{"role":"assistant","content":"</s>"}]}`, "‹s›user:<end>‹end›\nassistant:[</s>‹end›]\n"),
		"typed in text":  {format: JSON, content: `{"text":"a</s>"}`, want: of("[‹s›a</s>‹/s›]"), notices: of(`"</s>" at line 1`)},
		"all":            {format: JSON, content: hello, options: Options{TrainOn: All}, want: of("[‹s›user:Hi‹end›\nassistant:Yo‹end›\n]")},
		"two columns":    {format: JSON, content: `{"q":"1+1=","a":"2","text":"no"}`, options: Options{Columns: of("q", "a")}, want: of("‹s›1+1=[2‹/s›]")},
		"cut and dropped": {
			format: JSON, options: Options{MaxLength: 5}, content: lines(`{"text":"123456"}`, hello, `{"text":"123"}`, `{"text":" "}`, `{"messages":[]}`),
			want:    of("[‹s›1234]", "[‹s›123‹/s›]"),
			notices: of("2 samples of 10 tokens", "counts 8", "2 samples were cut to 5", "1 sample was dropped, since the cut left no label; the first is at line 2", "2 samples were dropped for"),
		},
	})
	checkAll(t, tinytext.Decoder(t, "{% for m in messages %}{{ m.content }}<end>{% endfor %}"), map[string]reading{
		"a call that the template leaves out": {
			format: JSON, content: `{"conversations":[{"from":"human","value":"Hi"},{"from":"function_call","value":"{}"}]}`, notices: of("line 1", "only tool calls"),
		},
	})
	checkAll(t, tinytext.Decoder(t, ""), map[string]reading{
		"Alpaca with no template": row(`{"instruction":"Hi %s","output":"Yo"}`, "‹s›"+fmt.Sprintf(alpacaPrompt, "Hi %s")+"[Yo‹/s›]"),
		"a chat with no template": {format: JSON, content: hello, notices: of("line 1", "no chat template")},
	})
}

func TestBadRowsAreNamed(t *testing.T) {
	third := func(row string, phrase string) reading {
		return reading{format: JSON, content: lines(hello, "", row, `{"also": bad}`), notices: of("line 3: ", phrase)}
	}
	table := func(content string, phrases ...string) reading {
		return reading{format: CSV, content: content, notices: phrases}
	}
	checkAll(t, tinytext.Decoder(t, tinytext.Template), map[string]reading{
		"syntax":        third(`{"text": "a"`, "not valid JSON"),
		"no object":     third(`"text"`, "a string"),
		"no shape":      third(`{"question":"a"}`, `has "question"`),
		"null":          third(`{"text":null}`, "is null"),
		"null answer":   third(`{"instruction":"a","output":null,"text":"a"}`, `"output" is null`),
		"Python's list": table(lines("messages", `"[{'role': 'user', 'content': 'a'}]"`), "line 2: ", "json.dumps"),
		"not a list":    third(`{"messages":{}}`, "must be a list"),
		"no content":    third(`{"messages":[{"role":"user"}]}`, `message 1 of "messages": there is no "content"`),
		"role":          third(`{"messages":[{"role":"asistant","content":""}]}`, `no role "asistant"`),
		"image":         third(`{"messages":[{"role":"user","content":[{"type":"image"}]}]}`, "only text"),
		"Latin-1":       third("{\"text\":\"caf\xe9\"}", "not UTF-8"),
		"in an array":   {format: JSON, content: lines("[", hello+",", "  {", `"text": {}}`, "]"), notices: of("line 3: ", "must be a string")},
		"open array":    {format: JSON, content: lines("", "[", hello), notices: of("line 2 opens")},
		"cut short":     {format: JSON, content: lines(hello) + hello[:20], notices: of("line 2: the file ends")},
		"far down":      {format: JSON, content: strings.Repeat(lines(`{"text":"a"}`), 20000) + "{}", notices: of("line 20001: ")},
		"empty":         {format: JSON, content: "[]", notices: of("no samples")},
		"all cut":       {format: JSON, content: hello, options: Options{MaxLength: 8}, notices: of("no sample has a label in its first 8")},
		"too long":      {format: JSON, content: hello, options: Options{MaxLength: 257}, notices: of("up to 256")},
		"cells":         table(lines("text", `"a`, `b"`, "c,d"), "line 4 has 2 cells"),
		"open quote":    table(lines("text,n", "a,1", `"b,2`, `"c",3`), "line 3: a quote"),
		"same names":    table(lines("text,text", "a,b"), "both called"),
		"plain":         {content: strings.Repeat("line\n", 30000) + "caf\xe9", notices: of("line 30001: the text is not UTF-8")},
		"Parquet":       {format: Parquet, content: inParquet(t, []struct{ Text *string }{{new("a")}, {nil}}), notices: of("row 2: ", "is null")},
		"half Parquet":  {format: Parquet, content: inParquet(t, []struct{ Text string }{{"a"}})[:40], notices: of("damaged")},
	})
}

func inParquet[T any](t testing.TB, rows []T, options ...parquet.WriterOption) string {
	var file bytes.Buffer
	check(t, parquet.Write(&file, rows, options...))
	return file.String()
}

func TestEveryFormatGivesTheSameSamples(t *testing.T) {
	want := of("[‹s›é, \"b\"\nc‹/s›]", "[‹s›5\" nail‹/s›]")
	first, second := `{"id":1,"text":"é, \"b\"\nc"}`, `{"text":"5\" nail"}`
	cases := map[string]reading{
		"Parquet": {format: Parquet, want: want, content: inParquet(t, []struct {
			Image []byte
			Text  string
		}{{[]byte{0xff}, "é, \"b\"\nc"}, {nil, "5\" nail"}}, parquet.MaxRowsPerRowGroup(1), parquet.Compression(&parquet.Zstd))},
		"bare TSV": {format: CSV, content: lines("text\tn", `"Go," he said`+"\t1", `"so`+"\t2"), want: of("[‹s›\"Go,\" he said‹/s›]", "[‹s›\"so‹/s›]")},
	}
	for name, r := range map[string]reading{
		"JSON Lines": {format: JSON, content: lines("", first, " ", second, "")},
		"JSON":       {format: JSON, content: lines("[", first+",", second, "]")},
		"CSV":        {format: CSV, content: lines("id,Text", `1,"é, ""b""`, `c"`, "", ",", "id,Text", `2,5" nail,`)},
		"Excel":      {format: CSV, content: lines("sep=;", "text;id", `"é, ""b""`, `c";1`, `"5"" nail";2`)},
		"TSV":        {format: CSV, content: lines("A title", "text\tid", `"é, ""b""`, "c\"\t1", `"5"" nail"`+"\t2"), table: Table{Header: 2}},
		"no header":  {format: CSV, content: lines(`1,"é, ""b""`, `c"`, `2,5" nail`), table: Table{Header: NoHeader}, options: Options{Columns: of("last")}},
	} {
		utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(r.content)
		check(t, err)
		for saved, content := range map[string]string{
			"": r.content, " with no last line feed": strings.TrimSuffix(r.content, "\n"), " in UTF-16": utf16,
			" from Windows": "\ufeff" + strings.ReplaceAll(r.content, "\n", "\r\n"),
		} {
			r.content, r.want = content, want
			cases[name+saved] = r
		}
	}
	checkAll(t, tinytext.Decoder(t, ""), cases)
}

func TestNestedParquetKeepsItsOrderOfKeys(t *testing.T) {
	type function struct {
		Name      string `parquet:"name"`
		Arguments struct {
			Z *int32  `parquet:"z,optional"`
			A []int64 `parquet:"a"`
		} `parquet:"arguments"`
	}
	type call struct {
		Function function `parquet:"function"`
	}
	type message struct {
		Role    string `parquet:"role"`
		Content string `parquet:"content"`
		Calls   []call `parquet:"tool_calls,list"`
	}
	type row struct {
		Messages []message           `parquet:"messages,list"`
		Tools    []map[string]string `parquet:"tools,list"`
	}
	f, g := function{Name: "f"}, function{Name: "g"}
	f.Arguments.Z, f.Arguments.A = new(int32(1)), []int64{2, 3}
	content := inParquet(t, []row{
		{[]message{{"user", "p", nil}, {"assistant", "", []call{{f}, {g}}}}, []map[string]string{{"k": "v"}}},
		{[]message{{"user", "Hi", nil}, {"assistant", "Yo", nil}}, nil},
	})
	checkAll(t, tinytext.Decoder(t, tinytext.Template), map[string]reading{"tools": {format: Parquet, content: content, want: of(
		"‹s›tools:[{\"k\": \"v\"}]\nuser:p‹end›\nassistant:"+`[{"name": "f", "arguments": {"z": 1, "a": [2, 3]}}{"name": "g", "arguments": {"a": []}}‹end›]`+"\n", helloText)}})
}

func TestAPlainTextIsCutIntoSamplesAndLosesNothing(t *testing.T) {
	model, random := tinytext.Decoder(t, ""), rand.New(rand.NewPCG(1, 2))
	var text strings.Builder
	for _, words := range [][]string{{" y", "ab", "é", " ", "\n", "<s>"}, {"ab", "é"}} { // the second has nowhere good to cut
		for range 70000 {
			text.WriteString(words[random.IntN(len(words))])
		}
	}
	c, said, err := reading{content: "\ufeff" + strings.ReplaceAll(text.String(), "\n", "\r\n"), options: Options{MaxLength: 100}}.read(t, model)
	check(t, err)
	tok, err := tokenizer.Load(model)
	check(t, err)
	var got, want []Token
	for i := range c.Len() {
		sample := c.Sample(int32(i))
		if got = append(got, sample[1:]...); sample[0].ID() != 1 || len(sample) != 100 && i < c.Len()-1 {
			t.Fatalf("sample %d is %v", i, sample)
		}
	}
	for _, token := range append(encodePlain(tok, text.String()), tokenizer.Token{ID: 2}) {
		want = append(want, Token(token.ID)|counted)
	}
	if !slices.Equal(got, want) || strings.Contains(said, "cut") {
		t.Errorf("the samples have %d tokens, and the whole text has %d, or they differ; %s", len(got), len(want), said)
	}
}

func TestClassifiers(t *testing.T) {
	csv := func(rows ...string) string { return lines(append(of("text,label"), rows...)...) }
	numbered := inParquet(t, []struct {
		Text  string `parquet:"text"`
		Label int64  `parquet:"label"`
	}{{"a", 1}}, parquet.KeyValueMetadata("huggingface", `{"info":{"features":{"text":{"dtype":"string"},"label":{"names":["pos","neg"]}}}}`))
	checkAll(t, tinytext.Encoder(t), map[string]reading{
		"names":       {format: CSV, content: csv("a,pos", "</s>, neg"), want: of("‹s›a‹/s›=1:pos", "‹s›</s>‹/s›=0:neg"), notices: of(`"neg", "pos"`)},
		"numbers":     {format: CSV, content: csv("a,10", "b,9.0", ",9"), want: of("‹s›a‹/s›=1:10", "‹s›b‹/s›=0:9", "‹s›‹/s›=0:9")},
		"the model's": {format: CSV, content: csv("a,LABEL_2"), want: of("‹s›a‹/s›=2:LABEL_2")},
		"listed":      {format: CSV, content: csv("a,x", "b,0"), table: Table{Classes: of("y", "x")}, want: of("‹s›a‹/s›=1:x", "‹s›b‹/s›=0:y")},
		"stored":      {format: Parquet, content: numbered, want: of("‹s›a‹/s›=1:neg")},
		"learnt":      {format: Parquet, content: numbered, table: Table{Learnt: of("neg", "pos")}, want: of("‹s›a‹/s›=0:neg")},
		"predicted":   {format: CSV, content: csv("a,"), options: Options{Use: Prediction}, want: of("‹s›a‹/s›")},
		"every row predicted": {
			format: CSV, content: lines("text", `""`, "", "text", "sep=a"), options: Options{Use: Prediction}, want: of("‹s›‹/s›", "‹s›text‹/s›", "‹s›sep=a‹/s›"),
		},
		"pairs": {
			format: JSON, options: Options{Columns: of("p", "q"), MaxLength: 8}, table: Table{Labels: of("y")}, notices: of("2 samples were cut"),
			content: lines(`{"p":"1","q":"123456","y":true}`, `{"p":"123456","q":"1234","y":false}`, `{"p":"1","q":"","y":true}`),
			want:    of("‹s›1‹/s›[1234‹/s›]=1:true", "‹s›123‹/s›[12‹/s›]=0:false", "‹s›1‹/s›[‹/s›]=1:true"),
		},
		"unknown":   {format: CSV, content: csv("a,LABEL_1", "b,pos"), options: Options{Use: Evaluation}, notices: of(`line 3: the label "pos" is none`)},
		"missing":   {format: CSV, content: csv("a,x", "b,"), notices: of("line 3: ", "is empty")},
		"one class": {format: CSV, content: csv("a,x", "b,x"), notices: of("two classes")},
		"case":      {format: CSV, content: csv("a,x", "b,X"), notices: of("line 3: ", "only in case")},
		"quantity":  {format: CSV, content: csv("a,1", "b,3.8"), notices: of("line 3: ", "a quantity")},
		"no label":  {format: CSV, content: lines("text,stars", "a,1"), notices: of("plainly the label", `"stars"`)},
		"no text":   {format: CSV, content: lines("review,label", "a,1"), notices: of("plainly the text", `"review"`)},
		"packed":    {format: CSV, content: csv("a,x"), options: Options{Packing: true}, notices: of("next token")},
	})
}

// ragged is texts of very unequal lengths.
func ragged(samples int) string {
	var text strings.Builder
	random := rand.New(rand.NewPCG(3, 4))
	for i := range samples {
		fmt.Fprintf(&text, `{"text":"%d%s"}`+"\n", i, strings.Repeat(".", min(int(30*random.ExpFloat64()), 240)))
	}
	return text.String()
}

func TestPackedAndHeldOutRowsHaveEachSampleOnce(t *testing.T) {
	const samples = 2*packWindow + 3000
	model, temporary := tinytext.Decoder(t, ""), t.TempDir()
	t.Setenv("TMPDIR", temporary)
	c, _, err := reading{format: JSON, content: ragged(samples), options: Options{Packing: true, HoldOut: AFew}}.read(t, model)
	check(t, err)
	if left, _ := os.ReadDir(temporary); len(left) > 0 {
		t.Errorf("a crash would leave %v", left)
	}
	seen := map[int32]bool{}
	for _, rows := range []*Rows{c.Rows, c.HeldOut} {
		for i := range rows.Len() {
			for _, sample := range rows.Row(i) {
				if seen[sample] || rows.Length(i) > 256 {
					t.Fatalf("row %d has %d tokens, and the samples %v", i, rows.Length(i), rows.Row(i))
				}
				seen[sample] = true
			}
		}
	}
	if held := c.HeldOut.samples; len(seen) != samples || len(held) != 500 || slices.Max(held) < samples*9/10 || c.Rows.density() < 0.99 {
		t.Errorf("%d samples, of which %d are held out, fill %v of the rows", len(seen), len(held), c.Rows.density())
	}
	if _, held, _ := split(99, AFew); held != nil {
		t.Errorf("of 99 samples, %d are held out", len(held))
	}
}

func TestTheDigestFollowsWhatTheModelGets(t *testing.T) {
	model, chats := tinytext.Decoder(t, tinytext.Template), lines(hello, hello, hello)
	digest := func(content string, o Options) string {
		c, _, err := reading{format: JSON, content: content, options: o}.read(t, model)
		check(t, err)
		return c.Rows.Digest()
	}
	digests := of(digest(chats, Options{}), digest(strings.Replace(chats, "Hi", "Ho", 1), Options{}), digest(chats, Options{TrainOn: All}),
		digest(chats, Options{MaxLength: 22}), digest(chats, Options{Packing: true}), digest(chats, Options{HoldOut: 0.3}))
	if len(slices.Compact(slices.Sorted(slices.Values(digests)))) < len(digests) || digest("\n"+chats, Options{}) != digests[0] {
		t.Errorf("the digests are %q", digests)
	}
}

func TestChooseLengths(t *testing.T) {
	for _, c := range []struct {
		rows map[int]int
		want []int
	}{
		{map[int]int{16: 10, 256: 1}, []int{256}},                                                          // too little to save
		{map[int]int{240: 9000, 256: 1000}, []int{256}},                                                    // too small a share
		{map[int]int{16: 500, 32: 500, 48: 5, 512: 5}, []int{16, 32, 512}},                                 // 48 is not worth one
		{map[int]int{16: 6400, 64: 1600, 256: 300, 512: 9, 1024: 99, 4096: 25}, []int{16, 64, 1024, 4096}}, // no more than four
	} {
		if got := chooseLengths(c.rows); !slices.Equal(got, c.want) {
			t.Errorf("%v gives %v, want %v", c.rows, got, c.want)
		}
	}
}

func FuzzRead(f *testing.F) {
	f.Add(int(JSON), hello)
	f.Add(int(CSV), "prompt,completion\n\"a\",b\n")
	f.Add(int(Plain), "é\r\n")
	f.Add(int(Parquet), inParquet(f, []struct {
		Messages []struct{ Role, Content string }
	}{{[]struct{ Role, Content string }{{"assistant", "a"}}}}))
	model := tinytext.Decoder(f, tinytext.Template)
	f.Fuzz(func(t *testing.T, format int, content string) {
		c, _, err := reading{format: Format(format & 3), content: content, options: Options{MaxLength: 32, Packing: true}}.read(t, model)
		if err == nil && (c.Rows.Len() == 0 || c.Rows.FullLength() > 32 || c.MaxID > 130) {
			t.Errorf("%d rows of %d tokens, up to %d", c.Rows.Len(), c.Rows.FullLength(), c.MaxID)
		}
	})
}
