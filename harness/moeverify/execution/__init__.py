"""Running a kernel on a case, in a child process that may die."""
