package config

import "strings"

// nearestKey returns the key or object that a path was probably meant to be, or "".
func nearestKey(path string) string {
	parent, name := splitPath(path)
	if right, ok := elsewhere[name]; ok {
		return right
	}
	var all, siblings []string
	misplaced := ""
	for _, k := range keys {
		for known := strings.TrimSuffix(k.path, ".*"); known != ""; {
			knownParent, knownName := splitPath(known)
			all = append(all, known)
			if knownParent == parent {
				siblings = append(siblings, knownName)
				if short, ok := strings.CutPrefix(known, stage3); ok {
					siblings = append(siblings, short)
				}
			}
			if knownName == name && misplaced == "" {
				misplaced = known
			}
			known = strings.TrimSuffix(knownParent, ".")
		}
	}
	near := nearest(name, siblings)
	switch {
	case near != "" && (misplaced == "" || distance(name, near) <= 1):
		return parent + near
	case len(siblings) == 0 && nearest(path, all) != "": // the parent is what is misspelt
		return nearest(path, all)
	}
	return misplaced
}

// nearest returns the candidate fewest edits from word, or "" if even that one is unlike it.
func nearest(word string, candidates []string) string {
	best, least := "", len(word)*2/5+1
	for _, candidate := range candidates {
		if len(word)-len(candidate) >= least {
			continue
		}
		if d := distance(strings.ToLower(word), strings.ToLower(candidate)); d < least {
			best, least = candidate, d
		}
	}
	return best
}

// distance counts the insertions, deletions, changes and swaps of neighbours that turn a into b.
func distance(a, b string) int {
	older, above, row := make([]int, len(b)+1), make([]int, len(b)+1), make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		older, above, row = above, row, older
		row[0] = i + 1
		for j := range len(b) {
			switch {
			case a[i] == b[j]:
				row[j+1] = above[j]
			case i > 0 && j > 0 && a[i] == b[j-1] && a[i-1] == b[j]:
				row[j+1] = 1 + min(older[j-1], above[j+1], row[j])
			default:
				row[j+1] = 1 + min(above[j], above[j+1], row[j])
			}
		}
	}
	return row[len(b)]
}
