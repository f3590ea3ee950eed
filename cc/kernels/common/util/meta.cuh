// This file holds the little of the standard library that the kernels need, since NVRTC is given only this project's
// headers.
#pragma once

namespace jbs {

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool kCondition, class IfTrue, class IfFalse>
struct Choice {
  using Type = IfTrue;
};
template <class IfTrue, class IfFalse>
struct Choice<false, IfTrue, IfFalse> {
  using Type = IfFalse;
};
template <bool kCondition, class IfTrue, class IfFalse>
using Conditional = typename Choice<kCondition, IfTrue, IfFalse>::Type;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
constexpr int smaller(int a, int b) { return a < b ? a : b; }
constexpr int larger(int a, int b) { return a > b ? a : b; }

// An `Index` is an integer that is known at compile time, like `std::integral_constant`.
template <int kValue>
struct Index {
  static constexpr int value = kValue;
  constexpr operator int() const { return kValue; }
};

template <int kCount, int... kLater>
struct Indices : Indices<kCount - 1, kCount - 1, kLater...> {};
template <int... kAll>
struct Indices<0, kAll...> {
  __forceinline__ static void for_each(auto& body) { (body(Index<kAll>{}), ...); }
};

// Calls `body(Index<i>{})` for each i below `kCount`. The index is a constant from the start, whereas `#pragma unroll`
// can come too late to keep an indexed array in registers.
template <int kCount>
__forceinline__ void static_for(auto body) {
  Indices<kCount>::for_each(body);
}

template <class... Items>
struct Tuple {
  auto apply(auto function, const auto&... items) const { return function(items...); }
  void for_each(auto) {}
};

template <class First, class... Rest>
struct Tuple<First, Rest...> {
  First first;
  Tuple<Rest...> rest;

  Tuple() = default;
  Tuple(First first, Rest... rest) : first(first), rest(rest...) {}

  // Returns `function(earlier..., items...)`, where `items` are this tuple's.
  auto apply(auto function, const auto&... earlier) const { return rest.apply(function, earlier..., first); }
  void for_each(auto visit) {
    visit(first);
    rest.for_each(visit);
  }

  template <int kIndex>
  auto& operator[](Index<kIndex>) {
    if constexpr (kIndex == 0) {
      return first;
    } else {
      return rest[Index<kIndex - 1>{}];
    }
  }
};

template <class... Items>
Tuple(Items...) -> Tuple<Items...>;

}  // namespace jbs
