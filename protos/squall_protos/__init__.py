"""The protobuf messages and gRPC services of squall's nodes. `make protos` generates `wire_pb2` from wire.proto."""
