//! The manual's pictures and links. `integration-tests` runs its examples.

mod algorithms_picture;
mod links;
