#include "weft/tp/fuse.h"

#include <algorithm>
#include <array>
#include <unordered_map>
#include <utility>

#include "weft/runtime/passes.h"
#include "weft/tp/uses.h"

namespace weft {
namespace {

using Views = std::span<const View>;

// Places among the operands of Kernels::gemm and Kernels::layer_norm.
enum GemmOperand { kLeft, kRight, kBias, kProduct };
enum NormOperand { kInput, kResidual, kTotal = 4 };

/// Deferred work is left alone, as it is yet to move.
template <class Detail>
const Detail* detail_of(const Instruction& instruction) {
  return instruction.context.overlap == Overlap::defer ? nullptr : std::any_cast<Detail>(&instruction.action.detail);
}

/// The formula, if `instruction` maps it between matrices of one shape and type, and accumulates nothing.
template <class Wanted>
const Wanted* plain_map(const Instruction& instruction, size_t operands) {
  const auto* wanted = std::get_if<Wanted>(detail_of<Formula>(instruction));
  if (wanted == nullptr || instruction.uses.size() != operands) return nullptr;
  const View& first = instruction.uses[0].view;
  const bool plain = std::ranges::all_of(instruction.uses, [&](const Use& use) {
    return use.allocation && use.access != Access::accumulate && use.view.rows == first.rows &&
           use.view.cols == first.cols && use.view.dtype == first.dtype;
  });
  return plain ? wanted : nullptr;
}

bool is_addition(const Instruction& instruction) {
  const auto* add = plain_map<formulas::Add>(instruction, 3);
  return add != nullptr && add->scale == 1;
}

bool works_in_place(std::span<const Use> uses) {
  return std::ranges::any_of(uses, [&](const Use& out) {
    return out.allocation && out.access != Access::read && std::ranges::any_of(uses, [&](const Use& in) {
             return in.access == Access::read && in.allocation == out.allocation;
           });
  });
}

/// Elementwise work on a GEMM's product, and the kernel that does both.
struct Epilogue {
  const char* name;
  Use product;
  std::vector<Use> others;  ///< With the product's rows.
  /// Takes the GEMM's inputs, then the product if it is kept, then the others.
  void (*run)(Kernels&, Views);
  bool forward = true;  ///< Of x wᵀ + bias, rather than of dy w.
  bool keeps_product = false;
};

/// Instructions keep their places. One that has become part of another is left empty.
class Fuser {
 public:
  Fuser(Program& program, Kernels& kernels) : program_(program), kernels_(kernels) {
    for (size_t at = 0; at < program.size(); ++at) {
      for (const Use& use : program[at].uses) {
        Users& users = users_[use.allocation.get()];
        if (use.access == Access::read) {
          ++users.reads;
        } else {
          users.writers.push_back(at);
        }
      }
    }
  }

  /// Joins the instruction at `at` with those that make its input.
  void visit(size_t at) {
    const Instruction& instruction = program_[at];
    const std::vector<Use>& uses = instruction.uses;
    if (plain_map<formulas::SwiGlu>(instruction, 3)) {
      fuse_swiglu(at);
    } else if (plain_map<formulas::SwiGluBackward>(instruction, 5)) {
      const auto run = [](Kernels& kernels, Views v) {
        kernels.linear_swiglu_backward(
            {.grad_out = v[0], .weight = v[1], .gate = v[3], .up = v[4], .grad_gate = v[5], .grad_up = v[6]});
      };
      dissolve(at, {"swiglu.backward", uses[0], {uses.begin() + 1, uses.end()}, run, false});
    } else if (is_addition(instruction)) {
      for (const Epilogue& epilogue : additions(uses[0], uses[1], uses[2])) {
        if (dissolve(at, epilogue)) break;
      }
    } else if (detail_of<NormOptions>(instruction)) {
      if (!uses[kResidual].allocation) pull_addition_into_norm(at);
      if (uses[kResidual].allocation) push_residual_into_gemms(at);
    }
  }

 private:
  struct Users {
    size_t reads = 0;
    std::vector<size_t> writers;  ///< As recorded: what stands there may since have been fused or emptied.
  };

  /// Either term may be the product.
  static std::array<Epilogue, 2> additions(const Use& a, const Use& b, const Use& total) {
    const auto run = [](Kernels& kernels, Views v) {
      kernels.linear_add({.x = v[0], .weight = v[1], .bias = v[2], .residual = v[3], .out = v[4]});
    };
    return {Epilogue{"add", b, {a, total}, run}, Epilogue{"add", a, {b, total}, run}};
  }

  void fuse_swiglu(size_t at) {
    const Use &gate = program_[at].uses[0], &up = program_[at].uses[1], &out = program_[at].uses[2];
    const bool side_by_side = up.allocation == gate.allocation && up.view.stride == gate.view.stride &&
                              up.byte_offset == gate.byte_offset + gate.view.cols * size_of(gate.view.dtype);
    if (!side_by_side) return;
    Use gate_up = with_access(gate, Access::write);
    gate_up.view.cols *= 2;
    const auto run = [](Kernels& kernels, Views v) {
      kernels.linear_swiglu({.x = v[0], .weights = v[1], .biases = v[2], .gate_up = v[3], .out = v[4]});
    };
    dissolve(at, {.name = "swiglu", .product = gate_up, .others = {out}, .run = run, .keeps_product = true});
  }

  void push_residual_into_gemms(size_t at) {
    std::vector<Use>& uses = program_[at].uses;
    for (const Epilogue& epilogue : additions(uses[kInput], uses[kResidual], uses[kTotal])) {
      if (!push_into_gemms(at, epilogue)) continue;
      uses[kInput] = with_access(std::exchange(uses[kTotal], {}), Access::read);
      uses[kResidual] = {};
      return;
    }
  }

  /// One block ends with an addition, and the next begins with a norm.
  void pull_addition_into_norm(size_t at) {
    std::vector<Use> uses = program_[at].uses;
    const std::optional<size_t> add = movable_writer(uses[kInput], at);
    if (!add || !is_addition(program_[*add]) || !same_matrix(program_[*add].uses[2], uses[kInput])) return;
    uses[kInput] = program_[*add].uses[0];
    uses[kResidual] = program_[*add].uses[1];
    uses[kTotal] = program_[*add].uses[2];
    if (works_in_place(uses)) return;
    program_[at].uses = std::move(uses);
    program_[*add] = {};
  }

  /// Replaces the instruction at `at`, which is nothing but `epilogue`. If it can't move up to its GEMM, because what
  /// it reads is recomputed in between, the GEMM moves down to it.
  bool dissolve(size_t at, const Epilogue& epilogue) {
    if (push_into_gemms(at, epilogue)) {
      program_[at] = {};
      return true;
    }
    const std::optional<size_t> gemm = movable_writer(epilogue.product, at);
    std::optional<Instruction> fused = gemm ? with_epilogue(program_[*gemm], epilogue, 0) : std::nullopt;
    if (!fused || program_[*gemm].uses[kProduct].view.rows != epilogue.product.view.rows) return false;
    program_[at] = std::move(*fused);
    program_[*gemm] = {};
    return true;
  }

  /// Gives each GEMM that makes some rows of the product the same rows of `epilogue`, which was due at `at`.
  bool push_into_gemms(size_t at, const Epilogue& epilogue) {
    std::vector<size_t> gemms = users_.at(epilogue.product.allocation.get()).writers;
    if (gemms.empty() || gemms.back() >= at || !is_clear(epilogue.others, gemms.front(), at)) return false;
    if (!std::ranges::all_of(gemms, [&](size_t gemm) { return detail_of<GemmOptions>(program_[gemm]); })) return false;
    std::ranges::sort(gemms, {}, [&](size_t gemm) {
      const Use& piece = program_[gemm].uses[kProduct];
      return std::pair(piece.byte_offset, piece.view.rows);
    });

    Program pieces;
    int64_t rows = 0;
    for (const size_t gemm : gemms) {
      std::optional<Instruction> fused = with_epilogue(program_[gemm], epilogue, rows);
      if (!fused) return false;
      pieces.push_back(std::move(*fused));
      rows += program_[gemm].uses[kProduct].view.rows;
    }
    if (rows != epilogue.product.view.rows) return false;
    for (size_t i = 0; i < gemms.size(); ++i) program_[gemms[i]] = std::move(pieces[i]);
    return true;
  }

  /// Empty unless `gemm` is a product that the kernel can make, of the rows from `first_row` on.
  std::optional<Instruction> with_epilogue(const Instruction& gemm, const Epilogue& epilogue, int64_t first_row) const {
    const auto* options = detail_of<GemmOptions>(gemm);
    if (options == nullptr || options->transpose_a || options->transpose_b != epilogue.forward) return std::nullopt;
    const Use& piece = gemm.uses[kProduct];
    const Range rows{first_row, first_row + piece.view.rows};
    if (piece.access != Access::write || !same_matrix(piece, rows_of(epilogue.product, rows)) ||
        piece.view.stride != epilogue.product.view.stride || piece.view.dtype != gemm.uses[kLeft].view.dtype ||
        (!epilogue.forward && gemm.uses[kBias].allocation) ||
        (!epilogue.keeps_product && !is_read_once(epilogue.product))) {
      return std::nullopt;
    }
    Instruction fused{{.name = gemm.action.name + "+" + epilogue.name,
                       .run = [&kernels = kernels_, run = epilogue.run](Views views) { run(kernels, views); },
                       .flops = gemm.action.flops},
                      gemm.context,
                      gemm.uses};
    if (!epilogue.keeps_product) fused.uses.pop_back();
    for (const Use& other : epilogue.others) fused.uses.push_back(rows_of(other, rows));
    if (works_in_place(fused.uses)) return std::nullopt;
    return fused;
  }

  /// Whether nothing would miss it if its one reader made it for itself.
  bool is_read_once(const Use& use) const {
    return use.allocation && use.allocation->in_arena() && users_.at(use.allocation.get()).reads == 1;
  }

  /// The one instruction that writes `use`'s memory, if it could as well run just before `at`.
  std::optional<size_t> movable_writer(const Use& use, size_t at) const {
    const std::vector<size_t>& writers = users_.at(use.allocation.get()).writers;
    if (writers.size() != 1 || writers[0] >= at) return std::nullopt;
    return is_clear(program_[writers[0]].uses, writers[0] + 1, at) ? std::optional(writers[0]) : std::nullopt;
  }

  /// Whether work on `uses` may pass the instructions from `begin` up to `end`.
  bool is_clear(std::span<const Use> uses, size_t begin, size_t end) const {
    return std::none_of(&program_[begin], &program_[end],
                        [&](const Instruction& passed) { return conflict(passed.uses, uses); });
  }

  Program& program_;
  Kernels& kernels_;
  std::unordered_map<const Allocation*, Users> users_;
};

}  // namespace

void fuse_kernels(Program& program, Kernels& kernels) {
  Fuser fuser(program, kernels);
  for (size_t at = 0; at < program.size(); ++at) fuser.visit(at);
  std::erase_if(program, [](const Instruction& instruction) { return instruction.action.run == nullptr; });
}

}  // namespace weft
