"""Dense linear algebra, segment sums and assignment."""
