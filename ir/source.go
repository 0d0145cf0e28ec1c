package ir

// Source is a tensor that need not be in memory, such as a weight in a file or one that a seed defines.
// It can be read by slices, from several goroutines at once, so a rank reads only what it holds.
type Source interface {
	// Stored is the type in which the source keeps the tensor.
	Stored() Type
	// ReadAt fills dst with the stored elements from first on, in row-major order.
	ReadAt(dst []byte, first int) error
}

// Stored implements [Source].
func (t *Tensor) Stored() Type { return t.Type }

// ReadAt implements [Source].
func (t *Tensor) ReadAt(dst []byte, first int) error {
	copy(dst, t.Data[TypeOf(t.DType, first).Bytes():])
	return nil
}

// ReadAll returns the whole of a source. If that is a tensor already, it is not copied.
func ReadAll(s Source) (*Tensor, error) {
	if t, ok := s.(*Tensor); ok {
		return t, nil
	}
	t := NewTensor(s.Stored())
	return t, s.ReadAt(t.Data, 0)
}
