package hub

import (
	"cmp"
	"context"
	"crypto/sha1"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/dscc-dev/dscc/internal/badinput"
)

const model, token = "hf://owner/model", "hf_secret"

var first, second = strings.Repeat("a", 40), strings.Repeat("b", 40)

// A fakeHub serves one repository as the hub does: small files after a redirect of its own, and weights from storage on another port.
type fakeHub struct {
	settings
	t       *testing.T
	storage string

	mu        sync.Mutex
	commit    string
	files     map[string]string
	downloads []string                                      // the name and range of each
	intercept func(http.ResponseWriter, *http.Request) bool // reports whether it answered
}

func newHub(t *testing.T) *fakeHub {
	h := &fakeHub{t: t, commit: first, files: map[string]string{
		configFile: "{}", "tokenizer.json": "tokens", "tokenizer_config.json": "roles", weightsFile: "0123456789",
		"pytorch_model.bin": "pickle", "modeling.py": "code",
	}}
	serve := func(authorization string) string {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			want := authorization
			if strings.HasPrefix(r.URL.Path, "/bounced/") {
				want = ""
			}
			if got := r.Header.Get("Authorization"); got != want {
				t.Errorf("%s has the authorization %q", r.URL, got)
			}
			h.serve(w, r)
		}))
		t.Cleanup(server.Close)
		return server.URL
	}
	endpoint, _ := url.Parse(serve("Bearer " + token))
	h.storage = serve("")
	h.settings = settings{cache: t.TempDir(), endpoint: endpoint, token: token, statTimeout: time.Minute, downloadTimeout: time.Minute}
	return h
}

func hashOf(name, content string) string {
	if strings.HasSuffix(name, ".safetensors") {
		return fmt.Sprintf("%x", sha256.Sum256([]byte(content)))
	}
	return fmt.Sprintf("%x", sha1.Sum(fmt.Appendf(nil, "blob %d\x00%s", len(content), content)))
}

func (h *fakeHub) serve(w http.ResponseWriter, r *http.Request) {
	h.mu.Lock()
	defer h.mu.Unlock()
	_, name, _ := strings.Cut(r.URL.Path[1:], "/")
	rest, resolving := strings.CutPrefix(r.URL.EscapedPath(), "/owner/model/resolve/")
	if !resolving && r.Method == http.MethodGet {
		h.downloads = append(h.downloads, strings.TrimSpace(name+" "+r.Header.Get("Range")))
	}
	if h.intercept != nil && h.intercept(w, r) {
		return
	}
	if !resolving {
		http.ServeContent(w, r, "", time.Time{}, strings.NewReader(h.files[name]))
		return
	}
	revision, name, _ := strings.Cut(rest, "/")
	if !slices.Contains([]string{"main", "refs%2Fpr%2F1", h.commit}, revision) {
		refuse(http.StatusNotFound, "RevisionNotFound")(w, r)
		return
	}
	w.Header().Set("X-Repo-Commit", h.commit)
	content, ok := h.files[name]
	if !ok {
		refuse(http.StatusNotFound, "EntryNotFound")(w, r)
		return
	}
	w.Header().Set("X-Linked-Etag", `"`+hashOf(name, content)+`"`)
	if strings.HasSuffix(name, ".safetensors") {
		w.Header().Set("X-Linked-Size", fmt.Sprint(len(content)))
		http.Redirect(w, r, h.storage+"/large/"+name+"?signature=private", http.StatusFound)
	} else {
		http.Redirect(w, r, "/small/"+name, http.StatusTemporaryRedirect)
	}
}

func refuse(status int, code string) func(http.ResponseWriter, *http.Request) bool {
	return func(w http.ResponseWriter, r *http.Request) bool {
		w.Header().Set("X-Error-Code", code)
		w.Header().Set("X-Error-Message", r.Header.Get("Authorization"))
		w.WriteHeader(status)
		return true
	}
}

// change alters the hub between fetches.
func (h *fakeHub) change(f func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	f()
}

// onWeights has the next requests for the weights answered by these handlers.
func (h *fakeHub) onWeights(handlers ...http.HandlerFunc) {
	h.change(func() {
		h.intercept = func(w http.ResponseWriter, r *http.Request) bool {
			if !strings.HasPrefix(r.URL.Path, "/large/") || len(handlers) == 0 {
				return false
			}
			handler := handlers[0]
			handlers = handlers[1:]
			handler(w, r)
			return true
		}
	})
}

// wantFiles fetches, and checks that the folder has just these files, as the hub has them.
func (h *fakeHub) wantFiles(ref string, o Options, names ...string) string {
	h.t.Helper()
	dir, err := h.fetch(h.t.Context(), ref, o)
	if err != nil {
		h.t.Fatal(err)
	}
	got, want := map[string]string{}, map[string]string{}
	_ = fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, _ error) error {
		if data, _ := os.ReadFile(filepath.Join(dir, name)); !entry.IsDir() {
			got[name] = string(data)
		}
		return nil
	})
	for _, name := range names {
		want[name] = h.files[name]
	}
	if !maps.Equal(got, want) {
		h.t.Errorf("the folder has %v, want %v", got, want)
	}
	return dir
}

func (h *fakeHub) wantModel(o Options) string {
	h.t.Helper()
	return h.wantFiles(model, o, configFile, "tokenizer_config.json", "tokenizer.json", weightsFile)
}

func (h *fakeHub) wantError(ref, text string) error {
	h.t.Helper()
	_, err := h.fetch(h.t.Context(), ref, Options{})
	if err == nil || !strings.Contains(err.Error(), text) || strings.Contains(err.Error(), token) || strings.Contains(err.Error(), "signature") {
		h.t.Errorf("got %v, want an error with %q and no secret", err, text)
	}
	return err
}

func (h *fakeHub) wantDownloads(want ...string) {
	h.t.Helper()
	h.change(func() {
		if !slices.Equal(h.downloads, want) {
			h.t.Errorf("downloaded %q, want %q", h.downloads, want)
		}
		h.downloads = nil
	})
}

var smallFiles = []string{configFile, "tokenizer_config.json", "tokenizer.json"}

func TestLayout(t *testing.T) {
	h := newHub(t)
	var finished []string
	dir := h.wantModel(Options{Progress: func(file string, done, total int64) {
		if done == total {
			finished = append(finished, fmt.Sprint(file, " ", done))
		}
	}})
	h.wantDownloads(append(smallFiles, weightsFile)...)
	if want := []string{"config.json 2", "tokenizer_config.json 5", "tokenizer.json 6", "model.safetensors 10"}; !slices.Equal(finished, want) {
		t.Errorf("progress ended with %q", finished)
	}
	root := filepath.Join(h.cache, "models--owner--model")
	commit, _ := os.ReadFile(root + "/refs/main")
	link, _ := os.Readlink(filepath.Join(dir, configFile))
	const blob = "9e26dfeeb6e641a33dae4961196235bdb965b21b" // from git hash-object
	if dir != root+"/snapshots/"+first || string(commit) != first || link != "../../blobs/"+blob ||
		!isFile(root+"/.no_exist/"+first+"/chat_template.jinja") || !isFile(h.cache+"/.locks/models--owner--model/"+blob+".lock") {
		t.Errorf("%s has the commit %q and a link to %s", dir, commit, link)
	}

	h.wantModel(Options{})
	h.wantDownloads()
	h.change(func() { h.commit, h.files["tokenizer.json"] = second, "more tokens" })
	if dir := h.wantModel(Options{}); filepath.Base(dir) != second {
		t.Errorf("got %s after a new commit", dir)
	}
	h.wantDownloads("tokenizer.json")
}

func TestFetchesOnlyWhatIsNeeded(t *testing.T) {
	h := newHub(t)
	h.wantFiles(model+"@refs/pr/1", Options{ConfigOnly: true}, configFile)
	h.wantFiles(model+"@"+first, Options{NoWeights: true}, smallFiles...)

	h = newHub(t)
	delete(h.files, weightsFile)
	h.files[indexFile] = `{"weight_map": {"a": "1.safetensors", "b": "parts/2.safetensors", "c": "1.safetensors"}}`
	h.files["1.safetensors"], h.files["parts/2.safetensors"], h.files["consolidated.safetensors"] = "one", "two", "both"
	h.wantFiles(model, Options{}, append(smallFiles, indexFile, "1.safetensors", "parts/2.safetensors")...)

	h = newHub(t)
	h.files = map[string]string{adapterConfig: "{}", adapterWeights: "lora", "tokenizer.json": "tokens"}
	h.wantFiles(model, Options{}, adapterConfig, adapterWeights)
}

func TestBadInput(t *testing.T) {
	index := func(name string) map[string]string {
		return map[string]string{configFile: "{}", indexFile: `{"weight_map": {"a": "` + name + `"}}`}
	}
	for _, c := range []struct {
		ref, want string
		files     map[string]string
		intercept func(http.ResponseWriter, *http.Request) bool
	}{
		{ref: "hf://a/b/c", want: "does not name a model"},
		{ref: "hf://../b", want: "does not name a model"},
		{ref: "hf://owner--model", want: "does not name a model"},
		{ref: model + "@../../x", want: "does not name a model"},
		{ref: model + "@", want: "does not name a model"},
		{ref: model + "@v2", want: `no branch, tag or commit "v2"`},
		{intercept: refuse(403, "GatedRepo"), want: "is gated"},
		{intercept: refuse(401, ""), want: "or is private"},
		{intercept: refuse(404, "RepoNotFound"), want: "or is private"},
		{files: map[string]string{"model.gguf": ""}, want: "has no config.json"},
		{files: map[string]string{configFile: "{}", "pytorch_model.bin": ""}, want: "only as a pickle"},
		{files: index("../../../escaped.safetensors"), want: "not a safetensors file of that repository"},
		{files: index("/escaped.safetensors"), want: "not a safetensors file of that repository"},
		{files: index("pytorch_model.bin"), want: "not a safetensors file of that repository"},
		{files: index("absent.safetensors"), want: `needs the file "absent.safetensors"`},
	} {
		h := newHub(t)
		if h.intercept = c.intercept; c.files != nil {
			h.files = c.files
		}
		if err := h.wantError(cmp.Or(c.ref, model), c.want); !errors.Is(err, badinput.Err) {
			t.Errorf("%v is not bad input", err)
		}
	}
}

func TestHeadersCannotNameAPath(t *testing.T) {
	for _, headers := range [][2]string{{"../../../x", first}, {"", ""}} {
		h := newHub(t)
		h.intercept = func(w http.ResponseWriter, _ *http.Request) bool {
			w.Header().Set("X-Repo-Commit", headers[0])
			w.Header().Set("Etag", headers[1])
			w.Header().Set("Content-Type", "text/html")
			return true
		}
		_ = h.wantError(model, "as a hub does")
		if entries, _ := os.ReadDir(h.cache); len(entries) > 0 {
			t.Errorf("the cache has %v", entries)
		}
	}
}

func TestTokenDoesNotComeBackFromElsewhere(t *testing.T) {
	h := newHub(t)
	h.onWeights(func(w http.ResponseWriter, r *http.Request) {
		http.Redirect(w, r, h.endpoint.String()+"/bounced/"+path.Base(r.URL.Path), http.StatusFound)
	})
	h.wantModel(Options{})
}

// sendOnly promises the whole file, and sends a part.
func sendOnly(part string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", "10")
		fmt.Fprint(w, part)
		w.(http.Flusher).Flush()
	}
}

func unavailable(w http.ResponseWriter, _ *http.Request) {
	w.WriteHeader(http.StatusServiceUnavailable)
}

func TestResumes(t *testing.T) {
	const resumed = weightsFile + " bytes=4-"
	start := func(handlers ...http.HandlerFunc) *fakeHub {
		h := newHub(t)
		h.wantFiles(model, Options{NoWeights: true}, smallFiles...)
		h.wantDownloads(smallFiles...)
		h.onWeights(handlers...)
		return h
	}

	h := start(sendOnly("0123"), unavailable)
	h.wantModel(Options{})
	h.wantDownloads(weightsFile, resumed, resumed)

	h = start(sendOnly("0123"), sendOnly("0123456789")) // This server ignores ranges.
	h.wantModel(Options{})
	h.wantDownloads(weightsFile, resumed)

	h = start(func(w http.ResponseWriter, r *http.Request) {
		sendOnly("0123")(w, r)
		<-r.Context().Done()
	})
	h.downloadTimeout = 200 * time.Millisecond
	h.wantModel(Options{})

	// A later run carries on, and starts again if what it found was wrong.
	for part, want := range map[string][]string{"0123": {resumed}, "junk": {resumed, weightsFile}} {
		h = start(sendOnly(part), unavailable, unavailable, unavailable, unavailable)
		_ = h.wantError(model, "503")
		h.wantDownloads(weightsFile, resumed, resumed, resumed, resumed)
		h.wantModel(Options{})
		h.wantDownloads(want...)
	}
}

func TestChecksHashes(t *testing.T) {
	for _, name := range []string{"tokenizer.json", weightsFile} {
		h := newHub(t)
		h.intercept = func(w http.ResponseWriter, r *http.Request) bool {
			damage := r.Method == http.MethodGet && path.Base(r.URL.Path) == name
			if damage {
				fmt.Fprint(w, strings.Repeat("x", len(h.files[name])))
			}
			return damage
		}
		_ = h.wantError(model, name+" of "+model+" arrived damaged")
		h.change(func() { h.intercept = nil })
		h.wantModel(Options{})
	}
}

func TestWithoutTheHub(t *testing.T) {
	h := newHub(t)
	h.wantFiles(model, Options{NoWeights: true}, smallFiles...)
	h.change(func() { h.intercept = refuse(http.StatusBadGateway, "") })
	_ = h.wantError(model, "502")
	h.offline = true
	_ = h.wantError(model, "HF_HUB_OFFLINE is set")
	h.offline = false
	h.change(func() { h.intercept = nil })
	whole := h.wantModel(Options{})

	// Neither a plan nor a failed download of a newer commit loses the whole one.
	h.change(func() { h.commit, h.files[weightsFile] = second, "9876543210" })
	h.wantFiles(model, Options{ConfigOnly: true}, configFile)
	h.onWeights(slices.Repeat([]http.HandlerFunc{unavailable}, attempts)...)
	_ = h.wantError(model, "503")
	h.change(func() { h.intercept, h.files[weightsFile] = refuse(http.StatusBadGateway, ""), "0123456789" })
	warning := ""
	if dir := h.wantModel(Options{Warn: func(message string) { warning = message }}); dir != whole || !strings.Contains(warning, "cached copy") {
		t.Errorf("got %s, with the warning %q", dir, warning)
	}

	h.offline = true
	h.change(func() {
		h.intercept = func(_ http.ResponseWriter, r *http.Request) bool {
			t.Errorf("asked for %s while offline", r.URL)
			return false
		}
	})
	h.wantModel(Options{})
}

func TestSeveralAtOnce(t *testing.T) {
	h := newHub(t)
	var group sync.WaitGroup
	for range 4 { // Each opens the locks for itself, as a process would.
		group.Go(func() {
			if dir, err := h.fetch(t.Context(), model, Options{}); err != nil || !isFile(filepath.Join(dir, weightsFile)) {
				t.Errorf("got %q, %v", dir, err)
			}
		})
	}
	group.Wait()
	h.wantDownloads(append(smallFiles, weightsFile)...)
}

func TestCancel(t *testing.T) {
	h := newHub(t)
	ctx, cancel := context.WithCancel(t.Context())
	h.onWeights(func(_ http.ResponseWriter, r *http.Request) {
		cancel()
		<-r.Context().Done()
	})
	if _, err := h.fetch(ctx, model, Options{}); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestEnvironment(t *testing.T) {
	home := t.TempDir()
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "HF_") || strings.HasPrefix(name, "HUGGING") {
			t.Setenv(name, "")
		}
	}
	t.Setenv("TRANSFORMERS_OFFLINE", "")
	t.Setenv("XDG_CACHE_HOME", "")
	if err := os.WriteFile(home+"/token", []byte("saved\r\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	// Each row adds to those above it.
	for _, c := range [][3]string{
		{"HOME", home, "~/.cache/huggingface/hub https://huggingface.co  false"},
		{"XDG_CACHE_HOME", home + "/xdg", "~/xdg/huggingface/hub https://huggingface.co  false"},
		{"HF_HOME", "~", "~/hub https://huggingface.co saved false"},
		{"HF_HUB_CACHE", "$HOME/models", "~/models https://huggingface.co saved false"},
		{"HF_ENDPOINT", "http://mirror.example/hf/", "~/models http://mirror.example/hf saved false"},
		{"HF_TOKEN", "given\n", "~/models http://mirror.example/hf given false"},
		{"HF_HUB_OFFLINE", "0", "~/models http://mirror.example/hf given false"},
		{"HF_HUB_OFFLINE", "yes", "~/models http://mirror.example/hf given true"},
	} {
		t.Setenv(c[0], c[1])
		s, err := settingsFromEnvironment()
		if got := strings.ReplaceAll(fmt.Sprintf("%s %s %s %v", s.cache, s.endpoint, s.token, s.offline), home, "~"); err != nil || got != c[2] {
			t.Errorf("with %s: got %q, %v; want %q", c[0], got, err, c[2])
		}
	}
	t.Setenv("HF_ENDPOINT", "mirror.example")
	if _, err := Fetch(t.Context(), model, Options{}); !errors.Is(err, badinput.Err) || !strings.Contains(err.Error(), "HF_ENDPOINT") {
		t.Errorf("got %v", err)
	}
}

func TestAConfigAloneIsNoTokenizer(t *testing.T) {
	h := newHub(t)
	h.wantFiles(model, Options{ConfigOnly: true}, configFile)
	h.offline = true
	if _, err := h.fetch(t.Context(), model, Options{NoWeights: true}); err == nil || !strings.Contains(err.Error(), "does not have all") {
		t.Errorf("got %v", err)
	}
}
