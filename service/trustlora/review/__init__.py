"""Review: kept pictures, their queue and groups, their roles, and their export."""
