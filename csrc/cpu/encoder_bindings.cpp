// The Python bindings of the encoders' ops.
#include "bindings.h"
#include "ops/encoding.h"

namespace sluice {

void bind_encoding(nb::class_<Recording>& recording) {
  recording
      .def("add_rows",
           [](Recording& self, Address table, int table_rows, int columns, Address indices, int rows,
              Address out) {
             self.calls.push_back(AddRows{At{table}, table_rows, columns, At{indices}, rows, At{out}});
           })
      .def("layer_norm",
           [](Recording& self, Address x, int rows, int columns, const NormArgument& norm, Address bias) {
             self.calls.push_back(LayerNorm{At{x}, rows, columns, to_norm(norm), At{bias}});
           })
      .def("activated_matmul",
           [](Recording& self, Address x, int tokens, const MatrixArgument& matrix, Address bias, int unary,
              Address out) {
             Matmul op{At{x}, tokens, {}, {to_matrix(self.kernels, matrix)}, At{bias}, false, false, At{out}};
             op.unary = static_cast<Unary>(unary);
             self.reserved.check("a matmul", op.scratch(tokens, op.matrices[0].columns));
             self.calls.push_back(op);
           })
      .def("packed_attention",
           [](Recording& self, Address qkv, int heads, int kv_heads, int head_size, float scale,
              Address rotary, int positions, const RotationArgument& rotation, const NormArgument& query_norm,
              const NormArgument& key_norm, int window, const StepArgument& step, Address out) {
             self.reserved.check("packed attention", PackedAttention::scratch());
             self.calls.push_back(PackedAttention{At{qkv}, heads, kv_heads, head_size, scale, At{rotary},
                                                  positions, to_rotation(rotation), to_norm(query_norm),
                                                  to_norm(key_norm), window, to_step(step), At{out}});
           })
      .def("pool", [](Recording& self, Address x, int columns, const StepArgument& step, int count,
                      int pooling, Address out) {
        self.calls.push_back(PoolSpans{At{x}, columns, to_step(step), count, pooling, At{out}});
      });
}

}  // namespace sluice
