package option

// Adapter is the option of a job that names a LoRA adapter.
const Adapter Name = "Job.Adapter"
