package protocol

import (
	"archive/tar"
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"path/filepath"

	"github.com/klauspost/compress/zstd"
)

// The archive is one compressed tar file, so that programs share what they have in common. Its size and this mark follow it.
const mark = "gpucheck"

// Append adds all that is in a folder to the end of a binary.
func Append(path, dir string, level zstd.EncoderLevel) error {
	var packed bytes.Buffer
	compressor, err := zstd.NewWriter(&packed, zstd.WithEncoderLevel(level), zstd.WithWindowSize(64<<20))
	if err != nil {
		return err
	}
	archive := tar.NewWriter(compressor)
	if err := errors.Join(archive.AddFS(os.DirFS(dir)), archive.Close(), compressor.Close()); err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	_, err = file.Write(append(binary.LittleEndian.AppendUint64(packed.Bytes(), uint64(packed.Len())), mark...))
	return errors.Join(err, file.Close())
}

// Extract writes what was appended to a binary into a folder.
func Extract(path, dir string) error {
	content, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	content, marked := bytes.CutSuffix(content, []byte(mark))
	end := len(content) - 8
	if !marked || end < 0 || binary.LittleEndian.Uint64(content[end:]) > uint64(end) {
		return errors.New("this binary has no checks in it; copy the whole of the one that make gpu-check builds")
	}
	decompressor, err := zstd.NewReader(bytes.NewReader(content[end-int(binary.LittleEndian.Uint64(content[end:])) : end]))
	if err != nil {
		return err
	}
	defer decompressor.Close()
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	for archive := tar.NewReader(decompressor); ; {
		entry, err := archive.Next()
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
		case entry.Typeflag == tar.TypeDir:
			err = root.Mkdir(filepath.Clean(entry.Name), 0o700)
		default:
			if content, err = io.ReadAll(archive); err == nil {
				err = root.WriteFile(entry.Name, content, entry.FileInfo().Mode().Perm())
			}
		}
		if err != nil {
			return err
		}
	}
}
