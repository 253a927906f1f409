"""The clients, and the handles on matrices and jobs that they give."""
