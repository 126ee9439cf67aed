//! End-to-end tests, filed by topic.
