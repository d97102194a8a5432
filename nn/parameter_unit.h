#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "weft/dtensor/relocate.h"
#include "weft/nn/parameter.h"

namespace weft::detail {

/// Parameters whose gradients are reduced together, in one collective for each mesh axis. A unit is a single entry on
/// the tape. That entry is made before any op uses a member, so in backward it runs after the last of those ops.
///
/// Every parameter is in one. A plain unit is a bucket of DDP, or a parameter on its own. FSDP's units, in fsdp/unit.h,
/// also gather their members.
class ParameterUnit : public std::enable_shared_from_this<ParameterUnit> {
 public:
  using Members = std::vector<std::shared_ptr<ParameterState>>;

  /// `name` labels its collectives.
  explicit ParameterUnit(std::string name) : name_(std::move(name)) {}
  virtual ~ParameterUnit() = default;

  /// Takes parameters that are in no unit yet. They then keep this one alive.
  void adopt(std::vector<Parameter> parameters);
  /// Leaves out the parameters that only other pipeline stages use, and takes back those that this one now does.
  void update_members();
  size_t size() const { return members_.size(); }

  /// Makes the members' values ready for ops, unless they are at hand and up to date.
  void acquire();
  /// Lets go of the values. The next use acquires them again.
  virtual void release() { values_.clear(); }

  virtual DTensor value(const ParameterState& member);
  /// The member as it is stored, on the tape like its value but never gathered.
  DTensor stored_value(const ParameterState& member);

 protected:
  /// How gradients get from the layouts in which ops made them to the layouts in which they are stored.
  struct Reduction {
    std::function<void(const DeviceMesh&, std::vector<Move>)> emit;
    int64_t overrun_rows = 0;  ///< How far past the end of a gradient `emit` would like to read.
  };

  /// This rank's tensors of the members, laid out as ops see them, and in 8 bits for those that arrive so.
  virtual std::vector<Tensor> local_values();

  const Members& members() const { return members_; }
  void set_reduction(Reduction reduction) { reduction_ = std::move(reduction); }

 private:
  size_t index_of(const ParameterState& member) const;
  bool is_current(size_t index);
  void begin_pass();
  Edge edge_of(size_t index) const;

  std::string name_;
  Members adopted_;
  Members members_;  ///< Those of them that this rank uses.
  Reduction reduction_{[](const DeviceMesh& mesh, const std::vector<Move>& moves) { relocate(mesh, moves); }};
  std::shared_ptr<Node> node_;
  std::vector<uint64_t> stamps_;  ///< For each member, the forward pass and the weights that `node_` was made for.
  std::vector<DTensor> values_;
};

/// Gives this pipeline stage a compute copy and a gradient of a parameter that another owns, unless it has them.
void borrow(const Parameter& parameter);

/// Makes one temporary, with `spare` elements at its end. Returns a view of it for each of the `included` members,
/// shaped as ops see that member, and a null tensor for each of the others.
std::vector<Tensor> side_by_side(const ParameterUnit::Members& members, DType dtype,
                                 const std::function<bool(size_t index)>& included, int64_t spare = 0);

}  // namespace weft::detail
