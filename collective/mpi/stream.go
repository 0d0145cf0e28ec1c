package mpi

import "github.com/dscc-dev/dscc/collective"

// stream is some of a caller's buffers as one run of bytes, to be read or written once from start to end.
type stream struct {
	parts [][]byte
	at    int // the first part that is not used up
	left  int // bytes that no message has been made for
}

func (s *stream) reset() {
	clear(s.parts)
	*s = stream{parts: s.parts[:0]}
}

func (s *stream) add(parts ...[]byte) {
	for _, part := range parts {
		s.parts, s.left = append(s.parts, part), s.left+len(part)
	}
}

// claim is the size of the next message.
func (s *stream) claim(most int) int {
	n := min(s.left, most)
	s.left -= n
	return n
}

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

func (s *stream) read(dst []byte) {
	for len(dst) > 0 {
		dst = dst[copy(dst, s.next(len(dst))):]
	}
}

func (s *stream) write(src []byte) {
	for len(src) > 0 {
		src = src[copy(s.next(len(src)), src):]
	}
}

// minShare keeps a small collective from being cut into messages that are all overhead. It is a whole number of any element.
const minShare = 4096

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
		share := (total/ranks/minShare + 1) * minShare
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
