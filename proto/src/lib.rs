//! The gRPC protocol of a brood fleet.
