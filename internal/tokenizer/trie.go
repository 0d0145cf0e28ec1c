package tokenizer

import "iter"

// A trie finds the tokens that a text starts with. Its nodes are numbered, and the root is 0.
type trie struct {
	first [256]int32       // the root's children, which every search visits
	edges map[uint64]int32 // the others, by node<<8 | byte
	ids   []int32          // the token that ends at node i+1, or -1
}

// child returns 0 if there is none.
func (t *trie) child(node int32, b byte) int32 {
	if node == 0 {
		return t.first[b]
	}
	return t.edges[uint64(node)<<8|uint64(b)]
}

func (t *trie) add(text string, id int32) {
	if t.edges == nil {
		t.edges = map[uint64]int32{}
	}
	node := int32(0)
	for _, b := range []byte(text) {
		next := t.child(node, b)
		if next == 0 {
			t.ids = append(t.ids, -1)
			next = int32(len(t.ids))
			if node == 0 {
				t.first[b] = next
			} else {
				t.edges[uint64(node)<<8|uint64(b)] = next
			}
		}
		node = next
	}
	if node != 0 {
		t.ids[node-1] = id
	}
}

// prefixes yields the length and id of each token that a text starts with, shortest first.
func (t *trie) prefixes(text string) iter.Seq2[int, int32] {
	return func(yield func(int, int32) bool) {
		node := int32(0)
		for i := range len(text) {
			if node = t.child(node, text[i]); node == 0 {
				return
			}
			if id := t.ids[node-1]; id >= 0 && !yield(i+1, id) {
				return
			}
		}
	}
}
