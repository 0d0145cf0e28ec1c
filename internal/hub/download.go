package hub

import (
	"cmp"
	"context"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"io"
	"net/http"
	"os"
	"strings"
	"time"
)

// download completes a file, which is open for appending, and checks its hash. What arrived before a failure is kept, unless it is wrong.
func (c *client) download(ctx context.Context, file remoteFile, partial *os.File, progress func(done, total int64)) error {
	earlier, err := partial.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	furthest := earlier
	err = c.retry(ctx, file.name, func() (bool, error) {
		size, err := c.receive(ctx, file, partial, progress)
		progressed := size > furthest
		furthest = max(furthest, size)
		return progressed, err
	})
	if errors.As(err, new(missingFile)) {
		return fmt.Errorf("%s lists %s of %s, but does not have it. Try again later", c.endpoint.Host, file.name, c.ref)
	} else if err != nil {
		return err
	}
	if ok, err := isIntact(partial, file); ok || err != nil {
		return err
	}
	if err := partial.Truncate(0); err != nil {
		return err
	}
	if earlier > 0 { // The fault may be in what an earlier run left.
		return c.download(ctx, file, partial, progress)
	}
	return fmt.Errorf("%s of %s arrived damaged: it does not have the hash or size that %s gives for it. Run again, and if that fails, check HF_ENDPOINT and any proxy",
		file.name, c.ref, c.endpoint.Host)
}

// receive makes one request for the rest of a file, and returns how much of it there then is.
func (c *client) receive(ctx context.Context, file remoteFile, partial *os.File, progress func(done, total int64)) (int64, error) {
	size, err := partial.Seek(0, io.SeekEnd)
	if err != nil || file.size >= 0 && size >= file.size {
		return size, err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	stall := time.AfterFunc(c.downloadTimeout, func() { cancel(silence(c.downloadTimeout)) })
	defer stall.Stop()
	response, err := c.request(ctx, http.MethodGet, c.revisionOf(file.commit), file.name, size)
	if err != nil {
		return size, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusPartialContent || !strings.HasPrefix(response.Header.Get("Content-Range"), fmt.Sprintf("bytes %d-", size)) {
		if err := partial.Truncate(0); err != nil {
			return size, err
		}
		if size = 0; response.StatusCode != http.StatusOK {
			return 0, transient{error: errors.New("it does not send the range that was asked for")}
		}
	}

	buffer := make([]byte, 256<<10)
	for file.size < 0 || size < file.size {
		progress(size, file.size)
		stall.Reset(c.downloadTimeout)
		n, readErr := response.Body.Read(buffer)
		stall.Stop() // A slow disk is no fault of the hub's.
		if _, err := partial.Write(buffer[:n]); err != nil {
			return size, err
		}
		size += int64(n)
		if errors.Is(readErr, io.EOF) && size >= file.size {
			break
		} else if readErr != nil {
			return size, transient{error: cmp.Or(context.Cause(ctx), fmt.Errorf("the connection broke (%w)", readErr))}
		}
	}
	return size, nil
}

// isIntact takes a SHA-1 for git's, as the hub's is, or for that of the bare content.
func isIntact(f *os.File, file remoteFile) (bool, error) {
	size, err := f.Seek(0, io.SeekEnd)
	if err != nil || file.unhashed {
		return err == nil && (file.size < 0 || size == file.size), err
	}
	matches := func(h hash.Hash, header string) bool {
		_, err = io.Copy(h, io.MultiReader(strings.NewReader(header), io.NewSectionReader(f, 0, size)))
		return err == nil && hex.EncodeToString(h.Sum(nil)) == file.hash
	}
	var ok bool
	if len(file.hash) == 2*sha256.Size {
		ok = matches(sha256.New(), "")
	} else {
		ok = matches(sha1.New(), fmt.Sprintf("blob %d\x00", size)) || matches(sha1.New(), "")
	}
	return ok, err
}
