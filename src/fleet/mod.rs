//! One limit across many instances.
