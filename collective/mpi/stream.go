package mpi

import "github.com/dscc-dev/dscc/collective"

// stream is some of a caller's buffers as one run of bytes, to be read or written once from start to end.
type stream struct {
	parts [][]byte
	at    int // the first part that is not used up
	size  int
}

func (s *stream) reset() {
	clear(s.parts)
	*s = stream{parts: s.parts[:0]}
}

func (s *stream) add(parts ...[]byte) {
	for _, part := range parts {
		s.parts, s.size = append(s.parts, part), s.size+len(part)
	}
}

// within is how many of the n bytes from an offset on the stream has.
func (s *stream) within(offset, n int) int { return min(max(s.size-offset, 0), n) }

// next uses up at most n bytes, which lie together.
func (s *stream) next(n int) []byte {
	part := s.parts[s.at]
	if len(part) <= n {
		s.at++
		return part
	}
	s.parts[s.at] = part[n:]
	return part[:n]
}

// read fills dst, or as much of it as the stream can.
func (s *stream) read(dst []byte) {
	for len(dst) > 0 && s.at < len(s.parts) {
		dst = dst[copy(dst, s.next(len(dst))):]
	}
}

// write takes src, or as much of it as the stream has room for.
func (s *stream) write(src []byte) {
	for len(src) > 0 && s.at < len(s.parts) {
		src = src[copy(s.next(len(src)), src):]
	}
}

// widest is the size of the largest element.
const widest = 8

// addShare adds the part of a call's whole buffers that one of so many ranks is in charge of.
func (s *stream) addShare(call *collective.Call, rank, ranks int) {
	switch call.Kind {
	case collective.ReduceScatter:
		for i, whole := range call.In {
			s.add(clip(whole, rank*len(call.Out[i]), len(call.Out[i])))
		}
	case collective.AllGather:
		for i, whole := range call.Out {
			s.add(clip(whole, rank*len(call.In[i]), len(call.In[i])))
		}
	default:
		total := 0
		for _, b := range call.In {
			total += len(b)
		}
		share := (total + ranks*widest - 1) / (ranks * widest) * widest
		begin := rank * share
		for _, b := range call.In {
			s.add(clip(b, begin, share))
			begin -= len(b)
		}
	}
}

// clip is b[begin:begin+n], less whatever lies outside b.
func clip(b []byte, begin, n int) []byte {
	return b[min(max(begin, 0), len(b)):min(max(begin+n, 0), len(b))]
}
