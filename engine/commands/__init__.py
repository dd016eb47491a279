"""What the command line, the app and the Python API ask for. Each is a job's work, and imports
torch only once it needs the model."""
