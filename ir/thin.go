package ir

// IsThin reports whether a matmul has so few rows, as when one token is decoded, that it costs what reading its right operand does.
// Tensor cores would multiply mostly zeros.
func (v *Value) IsThin() bool {
	const rows = 8 // which is as many as share a head of keys in common models
	m := v.Dim(-2)
	return (m < rows || m == rows && v.Args[0].DType == F32) && v.Triangle == Whole && v.Limited == Unlimited && v.Grouped == ""
}
