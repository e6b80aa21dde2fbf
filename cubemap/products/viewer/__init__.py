"""`cubemap view`: a job's products in the browser."""
