// The one CUDA kernel of the simulation: it makes CUDA's checks, and then runs the operator's CPU kernel.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <span>

#include "aliases.h"
#include "random.h"

namespace simulated {

// How an operator differs from the rest. operators.py has the same values, and says which operator has which.
enum Trait {
  kView = 1,
  kAllocates = 2,
  kCopies = 4,
  kIndexes = 8,
  kSyncs = 16,
  kSumsInFp32 = 32,
  kRoundsScalars = 64,
};

enum SyncDebugMode { kSilent, kWarn, kRaise };

inline std::atomic<int64_t> launches{0};
inline std::atomic<int64_t> syncs{0};
inline std::atomic<int64_t> sync_debug_mode{kSilent};

inline void count_sync() {
  syncs++;
  TORCH_CHECK(sync_debug_mode != kRaise, "called a synchronizing CUDA operation");
  if (sync_debug_mode == kWarn) TORCH_WARN("called a synchronizing CUDA operation");
}

class Kernel : public c10::OperatorKernel {
  using Arguments = std::span<c10::IValue>;

 public:
  explicit Kernel(int traits) : traits_(traits) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, c10::Stack* stack) {
    // A view reads no data, so the CPU's code works on the CUDA tensor itself.
    if (has(kView)) return run_on_cpu(op, stack);

    Arguments arguments = Arguments(*stack).last(op.schema().arguments().size());
    c10::Device device = common_device(op, arguments);
    if (!has(kAllocates)) launches++;
    if (waits_for_device(op, arguments)) count_sync();
    bool copies_to_host = has(kCopies) && arguments[0].toTensor().is_cpu();
    bool rounds_scalar = has(kRoundsScalars) && has_scalar_on_device(arguments);

    Aliases aliases;
    for (c10::IValue& argument : arguments) {
      if (argument.isDevice()) argument = c10::Device(c10::kCPU);
      map_tensors(argument, [&](const Tensor& tensor) { return aliases.to_host(tensor); });
    }
    compute(op, stack, arguments, device, rounds_scalar);
    aliases.copy_back_resizes();
    if (copies_to_host) return;
    for (c10::IValue& result : Arguments(*stack).last(op.schema().returns().size())) {
      map_tensors(result, [&](const Tensor& tensor) { return aliases.to_device(tensor, device); });
    }
  }

 private:
  bool has(Trait trait) const { return traits_ & trait; }

  static void run_on_cpu(const c10::OperatorHandle& op, c10::Stack* stack) {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }

  // The device of the results. Raises if the arguments are on several.
  c10::Device common_device(const c10::OperatorHandle& op, Arguments arguments) const {
    std::optional<c10::Device> common;
    auto meet = [&](c10::Device device) {
      TORCH_CHECK(!common || *common == device, "Expected all tensors to be on the same device, but found at least two "
                  "devices, ", *common, " and ", device, ", in ", op.schema().name());
      common = device;
    };
    for (c10::IValue& argument : arguments) {
      if (argument.isDevice()) meet(cuda_device(argument.toDevice().index()));
      // CUDA takes numbers and indices from the host, and a copy may cross devices.
      bool may_be_on_host = has(kIndexes) && &argument != &arguments[0];
      map_tensors(argument, [&](const Tensor& tensor) {
        bool is_exempt = tensor.is_cpu() && (tensor.dim() == 0 || may_be_on_host);
        if (!is_exempt && !has(kCopies)) meet(tensor.device());
        return tensor;
      });
    }
    return common.value_or(cuda_device());
  }

  bool waits_for_device(const c10::OperatorHandle& op, Arguments arguments) const {
    if (has(kCopies)) {
      bool non_blocking = arguments[2].toBool();
      return !non_blocking && (arguments[0].toTensor().is_cpu() || arguments[1].toTensor().is_cpu());
    }
    if (op.schema().name() == "aten::index") {
      // The size of the result depends on the mask's values.
      for (const auto& index : arguments[1].toOptionalTensorVector()) {
        if (index && index->is_cuda() && index->scalar_type() == c10::kBool) return true;
      }
    }
    return has(kSyncs);
  }

  // CUDA casts a device's tensor with no dimensions to the other operand's 16 bits. A CPU reads it in fp32.
  static bool has_scalar_on_device(Arguments arguments) {
    if (!arguments[1].isTensor()) return false;
    const Tensor &values = arguments[0].toTensor(), &scalar = arguments[1].toTensor();
    bool is_scalar = scalar.is_cuda() && scalar.dim() == 0 && !scalar.is_complex();
    return is_scalar && values.dim() > 0 && c10::isReducedFloatingType(values.scalar_type());
  }

  void compute(const c10::OperatorHandle& op, c10::Stack* stack, Arguments arguments, c10::Device device,
               bool rounds_scalar) const {
    // On a card, neither autocast, autograd nor a dispatch mode sees the inside of a kernel.
    c10::impl::ExcludeDispatchKeyGuard unseen(
        c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset |
        c10::DispatchKeySet({c10::DispatchKey::Python, c10::DispatchKey::PythonTLSSnapshot}));
    if (rounds_scalar) arguments[1] = arguments[1].toTensor().to(arguments[0].toTensor().scalar_type());
    std::optional<DrawingFrom> drawing;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace(take_generator(arguments, device));
    if (has(kSumsInFp32) && has_16_bit_operands(arguments)) return compute_in_fp32(op, stack, arguments);
    run_on_cpu(op, stack);
  }

  static at::Generator take_generator(Arguments arguments, c10::Device device) {
    for (c10::IValue& argument : arguments) {
      if (!argument.isGenerator()) continue;
      at::Generator generator = std::exchange(argument, c10::IValue()).toGenerator();
      TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found '",
                  generator.device(), "'");
      return generator;
    }
    return default_generators[device.index()];
  }

  // False if the dtypes differ, so that the CPU kernel refuses them as CUDA's does.
  static bool has_16_bit_operands(Arguments arguments) {
    c10::ScalarType dtype = arguments[0].toTensor().scalar_type();
    for (c10::IValue& argument : arguments) {
      if (argument.isTensor() && argument.toTensor().defined() && argument.toTensor().scalar_type() != dtype) {
        return false;
      }
    }
    return dtype == c10::kHalf || dtype == c10::kBFloat16;
  }

  // A tensor core sums in fp32 and rounds once. This is also many times faster than the CPU's 16-bit products.
  static void compute_in_fp32(const c10::OperatorHandle& op, c10::Stack* stack, Arguments arguments) {
    c10::ScalarType dtype = arguments[0].toTensor().scalar_type();
    Tensor out = op.schema().is_mutable() ? arguments.back().toTensor() : Tensor();
    for (c10::IValue& argument : arguments) {
      map_tensors(argument, [](const Tensor& tensor) { return tensor.to(c10::kFloat); });
    }
    run_on_cpu(op, stack);
    for (c10::IValue& result : Arguments(*stack).last(op.schema().returns().size())) {
      map_tensors(result, [&](const Tensor& sum) {
        return out.defined() ? out.resize_(sum.sizes()).copy_(sum) : sum.to(dtype);
      });
    }
  }

  const int traits_;
};

}  // namespace simulated
