//! Middleware for `tower` services.
