// Written by tools/write_activation_kernels.py from the activations' declarations. Do not edit.
// clang-format off

#include "elementwise.h"

namespace jaxact {
namespace {

JAXACT_INLINE inline Values celu_value(const Values& x) {
  const auto v0 = at_most(at_least(x, -131.00482f), 0.0f);
  const auto v1 = at_most((v0 / 1.0f), 88.72284f);
  const auto v2 = nearest((v1 * 1.442695f));
  const auto v3 = ((v1 - (v2 * 0.69314575f)) - (v2 * 1.4286068e-06f));
  const auto v4 = (((0.0013882649f * v3) + 0.00836659f) * v3);
  const auto v5 = (((v4 + 0.0416672f) * v3) + 0.16666543f);
  const auto v6 = ((v3 * v3) * ((v5 * v3) + 0.49999997f));
  const auto v7 = (v6 + v3);
  const auto v8 = (at_least(v2, -127.0f) + 8.388735e+06f);
  const auto v9 = ((1.0f + v7) * reinterpret((reinterpret(v8) << 23)));
  const auto v10 = (at_least(at_most(v2, 2.0f), -127.0f) + 8.388735e+06f);
  const auto v11 = reinterpret((reinterpret(v10) << 23));
  const auto v12 = select((v2 > 2.0f), (v9 - 1.0f), ((v7 * v11) + (v11 - 1.0f)));
  return select((x > 0.0f), x, (1.0f * v12));
}

JAXACT_INLINE inline Values celu_slope(const Values& x) {
  const auto v0 = at_most(at_least(x, -131.00482f), 0.0f);
  const auto v1 = at_most((v0 / 1.0f), 88.72284f);
  const auto v2 = nearest((v1 * 1.442695f));
  const auto v3 = ((v1 - (v2 * 0.69314575f)) - (v2 * 1.4286068e-06f));
  const auto v4 = (((0.0013882649f * v3) + 0.00836659f) * v3);
  const auto v5 = (((v4 + 0.0416672f) * v3) + 0.16666543f);
  const auto v6 = ((v3 * v3) * ((v5 * v3) + 0.49999997f));
  const auto v7 = (at_least(v2, -127.0f) + 8.388735e+06f);
  const auto v8 = ((1.0f + (v6 + v3)) * reinterpret((reinterpret(v7) << 23)));
  return select((x > 0.0f), 1.0f, v8);
}

const Kernel celu_kernel("celu", plan_value<celu_value>);
const Kernel celu_grad_kernel("celu_grad", plan_gradient<celu_slope, Use::kSlope>);

JAXACT_INLINE inline Values elu_value(const Values& x) {
  const auto v0 = at_most(at_least(x, -131.00482f), 0.0f);
  const auto v1 = nearest((v0 * 1.442695f));
  const auto v2 = ((v0 - (v1 * 0.69314575f)) - (v1 * 1.4286068e-06f));
  const auto v3 = (((0.0013882649f * v2) + 0.00836659f) * v2);
  const auto v4 = (((v3 + 0.0416672f) * v2) + 0.16666543f);
  const auto v5 = ((v2 * v2) * ((v4 * v2) + 0.49999997f));
  const auto v6 = (at_least(v1, -127.0f) + 8.388735e+06f);
  const auto v7 = reinterpret((reinterpret(v6) << 23));
  const auto v8 = (1.0f * (((v5 + v2) * v7) + (v7 - 1.0f)));
  return select((x > 0.0f), x, v8);
}

JAXACT_INLINE inline Values elu_slope(const Values& x) {
  const auto v0 = at_most(at_least(x, -131.00482f), 0.0f);
  const auto v1 = nearest((v0 * 1.442695f));
  const auto v2 = ((v0 - (v1 * 0.69314575f)) - (v1 * 1.4286068e-06f));
  const auto v3 = (((0.0013882649f * v2) + 0.00836659f) * v2);
  const auto v4 = (((v3 + 0.0416672f) * v2) + 0.16666543f);
  const auto v5 = ((v2 * v2) * ((v4 * v2) + 0.49999997f));
  const auto v6 = (at_least(v1, -127.0f) + 8.388735e+06f);
  const auto v7 = ((1.0f + (v5 + v2)) * reinterpret((reinterpret(v6) << 23)));
  return select((x > 0.0f), 1.0f, (1.0f * v7));
}

const Kernel elu_kernel("elu", plan_value<elu_value>);
const Kernel elu_grad_kernel("elu_grad", plan_gradient<elu_slope, Use::kSlope>);

JAXACT_INLINE inline Values gelu_value(const Values& x) {
  const auto v0 = at_most(magnitude(x), 16.186712f);
  const auto v1 = nearest(((v0 * v0) * -0.7213475f));
  const auto v2 = (at_least(v1, -127.0f) + 8.388735e+06f);
  const auto v3 = (v0 * reinterpret((reinterpret(v2) << 23)));
  const auto v4 = reinterpret((reinterpret(v0) & -4096));
  const auto v5 = (((v0 - v4) * (v0 + v4)) - (v1 * -2.8572135e-06f));
  const auto v6 = (((v4 * v4) - (v1 * -1.3862915f)) + v5);
  const auto v7 = (v6 * -0.5f);
  const auto v8 = (((0.0013882649f * v7) + 0.00836659f) * v7);
  const auto v9 = (((v8 + 0.0416672f) * v7) + 0.16666543f);
  const auto v10 = ((v7 * v7) * ((v9 * v7) + 0.49999997f));
  const auto v11 = (((0.018989077f * v0) + 0.15572964f) * v0);
  const auto v12 = (((v11 + 0.55560535f) * v0) + 0.91085786f);
  const auto v13 = (((0.0094959065f * v0) + 0.08970595f) * v0);
  const auto v14 = (((v13 + 0.39136446f) * v0) + 0.90994173f);
  const auto v15 = (2.5066283f - (v12 / ((v14 * v0) + 1.0f)));
  const auto v16 = ((1.0f + (v10 + v7)) / (2.0f + (v0 * v15)));
  return (at_least(x, 0.0f) - (v3 * v16));
}

JAXACT_INLINE inline Values gelu_slope(const Values& x) {
  const auto v0 = (x < 0.0f);
  const auto v1 = at_most(magnitude(x), 16.186712f);
  const auto v2 = (((0.0094959065f * v1) + 0.08970595f) * v1);
  const auto v3 = (((v2 + 0.39136446f) * v1) + 0.90994173f);
  const auto v4 = ((v3 * v1) + 1.0f);
  const auto v5 = (((0.018989077f * v1) + 0.15572964f) * v1);
  const auto v6 = (((v5 + 0.55560535f) * v1) + 0.91085786f);
  const auto v7 = ((2.0f * v4) + (v1 * ((2.5066283f * v4) - v6)));
  const auto v8 = reinterpret((reinterpret(v1) & -4096));
  const auto v9 = nearest(((v1 * v1) * -0.7213475f));
  const auto v10 = (((v1 - v8) * (v1 + v8)) - (v9 * -2.8572135e-06f));
  const auto v11 = (((v8 * v8) - (v9 * -1.3862915f)) + v10);
  const auto v12 = (v11 * -0.5f);
  const auto v13 = ((0.0013882649f * v12) + 0.00836659f);
  const auto v14 = ((((v13 * v12) + 0.0416672f) * v12) + 0.16666543f);
  const auto v15 = ((v12 * v12) * ((v14 * v12) + 0.49999997f));
  const auto v16 = at_least(v9, -126.0f);
  const auto v17 = reinterpret(((v9 - v16) + 8.388735e+06f));
  const auto v18 = ((1.0f + (v15 + v12)) * reinterpret((v17 << 23)));
  const auto v19 = (((v4 / v7) - (v1 * 0.3989423f)) * v18);
  const auto v20 = (reinterpret((v16 + 8.388735e+06f)) << 23);
  const auto v21 = (select(v0, -1.0f, 1.0f) * (v19 * reinterpret(v20)));
  return (select(v0, 0.0f, 1.0f) - v21);
}

const Kernel gelu_kernel("gelu", plan_value<gelu_value>);
const Kernel gelu_grad_kernel("gelu_grad", plan_gradient<gelu_slope, Use::kSlope>);

JAXACT_INLINE inline Values gelu_approximate_value(const Values& x) {
  const auto v0 = at_least(x, -12.244884f);
  const auto v1 = (at_most(v0, 8.163256f) * 16.0f);
  const auto v2 = ((v1 * ((v1 * v1) + 5725.148f)) * -2.5132627e-05f);
  const auto v3 = nearest(v2);
  const auto v4 = at_most(v3, 124.0f);
  const auto v5 = reinterpret(((v4 - v3) + 8.388735e+06f));
  const auto v6 = nearest(v1);
  const auto v7 = ((v6 * v6) + 5725.0f);
  const auto v8 = ((v1 - v6) * ((v1 * (v1 + v6)) + v7));
  const auto v9 = ((v8 + (v1 * 0.14816058f)) - (v3 * 0.08314922f));
  const auto v10 = (((v6 * v7) - (v3 * -39789.0f)) + v9);
  const auto v11 = (v10 * -1.7420609e-05f);
  const auto v12 = ((0.0013882649f * v11) + 0.00836659f);
  const auto v13 = ((((v12 * v11) + 0.0416672f) * v11) + 0.16666543f);
  const auto v14 = ((v11 * v11) * ((v13 * v11) + 0.49999997f));
  const auto v15 = (reinterpret((v4 + 8.388735e+06f)) << 23);
  const auto v16 = ((1.0f + (v14 + v11)) * reinterpret(v15));
  return ((v0 * reinterpret((v5 << 23))) / (1.0f + v16));
}

JAXACT_INLINE inline Values gelu_approximate_slope(const Values& x) {
  const auto v0 = at_most(at_least(x, -12.244884f), 8.163256f);
  const auto v1 = (1.5957692f + (0.21406445f * (v0 * v0)));
  const auto v2 = (v0 * 16.0f);
  const auto v3 = nearest(v2);
  const auto v4 = ((v3 * v3) + 5725.0f);
  const auto v5 = ((v2 * ((v2 * v2) + 5725.148f)) * -2.5132627e-05f);
  const auto v6 = nearest(v5);
  const auto v7 = ((v2 - v3) * ((v2 * (v2 + v3)) + v4));
  const auto v8 = ((v7 + (v2 * 0.14816058f)) - (v6 * 0.08314922f));
  const auto v9 = (((v3 * v4) - (v6 * -39789.0f)) + v8);
  const auto v10 = (v9 * -1.7420609e-05f);
  const auto v11 = ((0.0013882649f * v10) + 0.00836659f);
  const auto v12 = ((((v11 * v10) + 0.0416672f) * v10) + 0.16666543f);
  const auto v13 = ((v10 * v10) * ((v12 * v10) + 0.49999997f));
  const auto v14 = at_most(v6, 124.0f);
  const auto v15 = (reinterpret((v14 + 8.388735e+06f)) << 23);
  const auto v16 = ((1.0f + (v13 + v10)) * reinterpret(v15));
  const auto v17 = (1.0f + v16);
  const auto v18 = reinterpret(((v14 - v6) + 8.388735e+06f));
  const auto v19 = ((1.0f + ((v0 * v1) * (v16 / v17))) * reinterpret((v18 << 23)));
  return (v19 / v17);
}

const Kernel gelu_approximate_kernel("gelu_approximate", plan_value<gelu_approximate_value>);
const Kernel gelu_approximate_grad_kernel("gelu_approximate_grad", plan_gradient<gelu_approximate_slope, Use::kSlope>);

JAXACT_INLINE inline Values hard_sigmoid_value(const Values& x) {
  const auto v0 = (at_most(at_least(x, -3.0f), 3.0f) + 3.0f);
  return (v0 * 0.16666667f);
}

JAXACT_INLINE inline Values hard_sigmoid_slope(const Values& x) {
  return select((magnitude(x) < 3.0f), 0.16666667f, 0.0f);
}

const Kernel hard_sigmoid_kernel("hard_sigmoid", plan_value<hard_sigmoid_value>);
const Kernel hard_sigmoid_grad_kernel("hard_sigmoid_grad", plan_gradient<hard_sigmoid_slope, Use::kPiecewiseSlope>);

JAXACT_INLINE inline Values hard_swish_value(const Values& x) {
  const auto v0 = at_least(x, -3.0f);
  const auto v1 = ((at_most(v0, 3.0f) + 3.0f) * 0.16666667f);
  return (v0 * v1);
}

JAXACT_INLINE inline Values hard_swish_slope(const Values& x) {
  const auto v0 = select((x >= 3.0f), 1.0f, ((x + 1.5f) * 0.33333334f));
  return select((x <= -3.0f), 0.0f, v0);
}

const Kernel hard_swish_kernel("hard_swish", plan_value<hard_swish_value>);
const Kernel hard_swish_grad_kernel("hard_swish_grad", plan_gradient<hard_swish_slope, Use::kSlope>);

JAXACT_INLINE inline Values hard_tanh_value(const Values& x) {
  return at_most(at_least(x, -1.0f), 1.0f);
}

JAXACT_INLINE inline Values hard_tanh_slope(const Values& x) {
  return select(((magnitude(x) > 1.0f) == 0), 1.0f, 0.0f);
}

const Kernel hard_tanh_kernel("hard_tanh", plan_value<hard_tanh_value>);
const Kernel hard_tanh_grad_kernel("hard_tanh_grad", plan_gradient<hard_tanh_slope, Use::kPiecewiseSlope>);

JAXACT_INLINE inline Values leaky_relu_value(const Values& x) {
  return select((x > 0.0f), x, (0.01f * x));
}

JAXACT_INLINE inline Values leaky_relu_slope(const Values& x) {
  return select((x >= 0.0f), 1.0f, 0.01f);
}

const Kernel leaky_relu_kernel("leaky_relu", plan_value<leaky_relu_value>);
const Kernel leaky_relu_grad_kernel("leaky_relu_grad", plan_gradient<leaky_relu_slope, Use::kPiecewiseSlope>);

JAXACT_INLINE inline Values log_sigmoid_value(const Values& x) {
  const auto v0 = negate(x);
  const auto v1 = at_least(negate(magnitude(v0)), -88.02969f);
  const auto v2 = nearest((v1 * 1.442695f));
  const auto v3 = ((v1 - (v2 * 0.69314575f)) - (v2 * 1.4286068e-06f));
  const auto v4 = (((0.0013882649f * v3) + 0.00836659f) * v3);
  const auto v5 = (((v4 + 0.0416672f) * v3) + 0.16666543f);
  const auto v6 = ((v3 * v3) * ((v5 * v3) + 0.49999997f));
  const auto v7 = (reinterpret((v2 + 8.388735e+06f)) << 23);
  const auto v8 = ((1.0f + (v6 + v3)) * reinterpret(v7));
  const auto v9 = ((-0.0023624632f * v8) + 0.011915144f);
  const auto v10 = ((((v9 * v8) + -0.029901557f) * v8) + 0.05662007f);
  const auto v11 = ((((v10 * v8) + -0.11068815f) * v8) + 1.3333082f);
  const auto v12 = (v8 - (v8 * (v8 / (2.0f + (v8 * v11)))));
  return negate((at_least(v0, 0.0f) + v12));
}

JAXACT_INLINE inline Values log_sigmoid_slope(const Values& x) {
  const auto v0 = at_most(negate(negate(x)), 88.72284f);
  const auto v1 = at_least(v0, -18.714973f);
  const auto v2 = nearest((v1 * 1.442695f));
  const auto v3 = ((v1 - (v2 * 0.69314575f)) - (v2 * 1.4286068e-06f));
  const auto v4 = (((0.0013882649f * v3) + 0.00836659f) * v3);
  const auto v5 = (((v4 + 0.0416672f) * v3) + 0.16666543f);
  const auto v6 = ((v3 * v3) * ((v5 * v3) + 0.49999997f));
  const auto v7 = (reinterpret((v2 + 8.388735e+06f)) << 23);
  const auto v8 = ((1.0f + (v6 + v3)) * reinterpret(v7));
  return (1.0f / (1.0f + v8));
}

const Kernel log_sigmoid_kernel("log_sigmoid", plan_value<log_sigmoid_value>);
const Kernel log_sigmoid_grad_kernel("log_sigmoid_grad", plan_gradient<log_sigmoid_slope, Use::kSlope>);

JAXACT_INLINE inline Values mish_value(const Values& x) {
  const auto v0 = at_least(x, -131.00482f);
  const auto v1 = negate(at_most(v0, 18.714973f));
  const auto v2 = nearest((v1 * 1.442695f));
  const auto v3 = at_most(v2, 124.0f);
  const auto v4 = reinterpret(((v3 - v2) + 8.388735e+06f));
  const auto v5 = ((v1 - (v2 * 0.69314575f)) - (v2 * 1.4286068e-06f));
  const auto v6 = (((0.0013882649f * v5) + 0.00836659f) * v5);
  const auto v7 = (((v6 + 0.0416672f) * v5) + 0.16666543f);
  const auto v8 = ((v5 * v5) * ((v7 * v5) + 0.49999997f));
  const auto v9 = (reinterpret((v3 + 8.388735e+06f)) << 23);
  const auto v10 = ((1.0f + (v8 + v5)) * reinterpret(v9));
  const auto v11 = (0.5f + (1.0f / (2.0f + (4.0f * v10))));
  return ((v0 * reinterpret((v4 << 23))) / (v10 + v11));
}

JAXACT_INLINE inline Values mish_slope(const Values& x) {
  const auto v0 = at_least(at_most(x, 18.714973f), -131.00482f);
  const auto v1 = (v0 < 0.0f);
  const auto v2 = nearest((v0 * 1.442695f));
  const auto v3 = ((v0 - (v2 * 0.69314575f)) - (v2 * 1.4286068e-06f));
  const auto v4 = (((0.0013882649f * v3) + 0.00836659f) * v3);
  const auto v5 = (((v4 + 0.0416672f) * v3) + 0.16666543f);
  const auto v6 = ((v3 * v3) * ((v5 * v3) + 0.49999997f));
  const auto v7 = (1.0f + (v6 + v3));
  const auto v8 = (at_least(v2, -127.0f) + 8.388735e+06f);
  const auto v9 = (v7 * reinterpret((reinterpret(v8) << 23)));
  const auto v10 = (4.0f * v0);
  const auto v11 = (v9 * (4.0f + v9));
  const auto v12 = ((4.0f * (1.0f + v0)) + (v9 * ((6.0f + v10) + v11)));
  const auto v13 = at_least(v2, -126.0f);
  const auto v14 = reinterpret(((v2 - v13) + 8.388735e+06f));
  const auto v15 = (v12 * (v7 * reinterpret((v14 << 23))));
  const auto v16 = (reinterpret((v13 + 8.388735e+06f)) << 23);
  const auto v17 = ((4.0f * (v0 - 1.0f)) + (v9 * (v10 - 2.0f)));
  const auto v18 = select(v1, (v15 * reinterpret(v16)), ((v9 * v17) - 4.0f));
  const auto v19 = (4.0f + (v9 * (8.0f + (v9 * (8.0f + v11)))));
  return (select(v1, 0.0f, 1.0f) + (v18 / v19));
}

const Kernel mish_kernel("mish", plan_value<mish_value>);
const Kernel mish_grad_kernel("mish_grad", plan_gradient<mish_slope, Use::kSlope>);

JAXACT_INLINE inline Values relu_value(const Values& x) {
  return select((x <= 0.0f), 0.0f, x);
}

JAXACT_INLINE inline Values relu_slope(const Values& x) {
  return select((x > 0.0f), 1.0f, 0.0f);
}

const Kernel relu_kernel("relu", plan_value<relu_value>);
const Kernel relu_grad_kernel("relu_grad", plan_gradient<relu_slope, Use::kPiecewiseSlope>);

JAXACT_INLINE inline Values relu6_value(const Values& x) {
  return at_most(select((x <= 0.0f), 0.0f, x), 6.0f);
}

JAXACT_INLINE inline Values relu6_slope(const Values& x) {
  return select(((x > 0.0f) & (x < 6.0f)), 1.0f, 0.0f);
}

const Kernel relu6_kernel("relu6", plan_value<relu6_value>);
const Kernel relu6_grad_kernel("relu6_grad", plan_gradient<relu6_slope, Use::kPiecewiseSlope>);

JAXACT_INLINE inline Values selu_value(const Values& x) {
  const auto v0 = at_most(at_least(x, -131.00482f), 0.0f);
  const auto v1 = nearest((v0 * 1.442695f));
  const auto v2 = ((v0 - (v1 * 0.69314575f)) - (v1 * 1.4286068e-06f));
  const auto v3 = (((0.0013882649f * v2) + 0.00836659f) * v2);
  const auto v4 = (((v3 + 0.0416672f) * v2) + 0.16666543f);
  const auto v5 = ((v2 * v2) * ((v4 * v2) + 0.49999997f));
  const auto v6 = (at_least(v1, -127.0f) + 8.388735e+06f);
  const auto v7 = reinterpret((reinterpret(v6) << 23));
  const auto v8 = (1.7580993f * (((v5 + v2) * v7) + (v7 - 1.0f)));
  return select((x > 0.0f), (x + (0.05070099f * x)), v8);
}

JAXACT_INLINE inline Values selu_slope(const Values& x) {
  const auto v0 = at_most(at_least(x, -131.00482f), 0.0f);
  const auto v1 = nearest((v0 * 1.442695f));
  const auto v2 = ((v0 - (v1 * 0.69314575f)) - (v1 * 1.4286068e-06f));
  const auto v3 = (((0.0013882649f * v2) + 0.00836659f) * v2);
  const auto v4 = (((v3 + 0.0416672f) * v2) + 0.16666543f);
  const auto v5 = ((v2 * v2) * ((v4 * v2) + 0.49999997f));
  const auto v6 = (at_least(v1, -127.0f) + 8.388735e+06f);
  const auto v7 = ((1.0f + (v5 + v2)) * reinterpret((reinterpret(v6) << 23)));
  return select((x > 0.0f), 1.050701f, (1.7580993f * v7));
}

const Kernel selu_kernel("selu", plan_value<selu_value>);
const Kernel selu_grad_kernel("selu_grad", plan_gradient<selu_slope, Use::kSlope>);

JAXACT_INLINE inline Values sigmoid_value(const Values& x) {
  const auto v0 = at_least(at_most(negate(x), 88.72284f), -18.714973f);
  const auto v1 = nearest((v0 * 1.442695f));
  const auto v2 = ((v0 - (v1 * 0.69314575f)) - (v1 * 1.4286068e-06f));
  const auto v3 = (((0.0013882649f * v2) + 0.00836659f) * v2);
  const auto v4 = (((v3 + 0.0416672f) * v2) + 0.16666543f);
  const auto v5 = ((v2 * v2) * ((v4 * v2) + 0.49999997f));
  const auto v6 = (reinterpret((v1 + 8.388735e+06f)) << 23);
  const auto v7 = ((1.0f + (v5 + v2)) * reinterpret(v6));
  return (1.0f / (1.0f + v7));
}

JAXACT_INLINE inline Values sigmoid_slope(const Values& x) {
  const auto v0 = at_least(negate(magnitude(x)), -88.02969f);
  const auto v1 = nearest((v0 * 1.442695f));
  const auto v2 = ((v0 - (v1 * 0.69314575f)) - (v1 * 1.4286068e-06f));
  const auto v3 = (((0.0013882649f * v2) + 0.00836659f) * v2);
  const auto v4 = (((v3 + 0.0416672f) * v2) + 0.16666543f);
  const auto v5 = ((v2 * v2) * ((v4 * v2) + 0.49999997f));
  const auto v6 = (reinterpret((v1 + 8.388735e+06f)) << 23);
  const auto v7 = ((1.0f + (v5 + v2)) * reinterpret(v6));
  return (v7 / (1.0f + (v7 * (2.0f + v7))));
}

const Kernel sigmoid_kernel("sigmoid", plan_value<sigmoid_value>);
const Kernel sigmoid_grad_kernel("sigmoid_grad", plan_gradient<sigmoid_slope, Use::kSlope>);

JAXACT_INLINE inline Values silu_value(const Values& x) {
  const auto v0 = at_least(x, -131.00482f);
  const auto v1 = negate(at_most(v0, 18.714973f));
  const auto v2 = nearest((v1 * 1.442695f));
  const auto v3 = at_most(v2, 124.0f);
  const auto v4 = reinterpret(((v3 - v2) + 8.388735e+06f));
  const auto v5 = ((v1 - (v2 * 0.69314575f)) - (v2 * 1.4286068e-06f));
  const auto v6 = (((0.0013882649f * v5) + 0.00836659f) * v5);
  const auto v7 = (((v6 + 0.0416672f) * v5) + 0.16666543f);
  const auto v8 = ((v5 * v5) * ((v7 * v5) + 0.49999997f));
  const auto v9 = (reinterpret((v3 + 8.388735e+06f)) << 23);
  const auto v10 = ((1.0f + (v8 + v5)) * reinterpret(v9));
  return ((v0 * reinterpret((v4 << 23))) / (1.0f + v10));
}

JAXACT_INLINE inline Values silu_slope(const Values& x) {
  const auto v0 = (x < 0.0f);
  const auto v1 = magnitude(x);
  const auto v2 = at_least(negate(v1), -131.00482f);
  const auto v3 = nearest((v2 * 1.442695f));
  const auto v4 = ((v2 - (v3 * 0.69314575f)) - (v3 * 1.4286068e-06f));
  const auto v5 = (((0.0013882649f * v4) + 0.00836659f) * v4);
  const auto v6 = (((v5 + 0.0416672f) * v4) + 0.16666543f);
  const auto v7 = ((v4 * v4) * ((v6 * v4) + 0.49999997f));
  const auto v8 = (1.0f + (v7 + v4));
  const auto v9 = (at_least(v3, -127.0f) + 8.388735e+06f);
  const auto v10 = (v8 * reinterpret((reinterpret(v9) << 23)));
  const auto v11 = ((1.0f - at_most(v1, 131.00482f)) + v10);
  const auto v12 = at_least(v3, -126.0f);
  const auto v13 = reinterpret(((v3 - v12) + 8.388735e+06f));
  const auto v14 = (v11 * (v8 * reinterpret((v13 << 23))));
  const auto v15 = (reinterpret((v12 + 8.388735e+06f)) << 23);
  const auto v16 = ((v14 * reinterpret(v15)) / (1.0f + (v10 * (2.0f + v10))));
  return (select(v0, 0.0f, 1.0f) - (select(v0, -1.0f, 1.0f) * v16));
}

const Kernel silu_kernel("silu", plan_value<silu_value>);
const Kernel silu_grad_kernel("silu_grad", plan_gradient<silu_slope, Use::kSlope>);

JAXACT_INLINE inline Values softrelu_value(const Values& x) {
  const auto v0 = at_least(negate(magnitude(x)), -88.02969f);
  const auto v1 = nearest((v0 * 1.442695f));
  const auto v2 = ((v0 - (v1 * 0.69314575f)) - (v1 * 1.4286068e-06f));
  const auto v3 = (((0.0013882649f * v2) + 0.00836659f) * v2);
  const auto v4 = (((v3 + 0.0416672f) * v2) + 0.16666543f);
  const auto v5 = ((v2 * v2) * ((v4 * v2) + 0.49999997f));
  const auto v6 = (reinterpret((v1 + 8.388735e+06f)) << 23);
  const auto v7 = ((1.0f + (v5 + v2)) * reinterpret(v6));
  const auto v8 = ((-0.0023624632f * v7) + 0.011915144f);
  const auto v9 = ((((v8 * v7) + -0.029901557f) * v7) + 0.05662007f);
  const auto v10 = ((((v9 * v7) + -0.11068815f) * v7) + 1.3333082f);
  const auto v11 = (v7 - (v7 * (v7 / (2.0f + (v7 * v10)))));
  return (at_least(x, 0.0f) + v11);
}

JAXACT_INLINE inline Values softrelu_slope(const Values& x) {
  const auto v0 = at_least(at_most(negate(x), 88.72284f), -18.714973f);
  const auto v1 = nearest((v0 * 1.442695f));
  const auto v2 = ((v0 - (v1 * 0.69314575f)) - (v1 * 1.4286068e-06f));
  const auto v3 = (((0.0013882649f * v2) + 0.00836659f) * v2);
  const auto v4 = (((v3 + 0.0416672f) * v2) + 0.16666543f);
  const auto v5 = ((v2 * v2) * ((v4 * v2) + 0.49999997f));
  const auto v6 = (reinterpret((v1 + 8.388735e+06f)) << 23);
  const auto v7 = ((1.0f + (v5 + v2)) * reinterpret(v6));
  return (1.0f / (1.0f + v7));
}

const Kernel softrelu_kernel("softrelu", plan_value<softrelu_value>);
const Kernel softrelu_grad_kernel("softrelu_grad", plan_gradient<softrelu_slope, Use::kSlope>);

JAXACT_INLINE inline Values tanh_value(const Values& x) {
  const auto v0 = at_most(magnitude(x), 9.357487f);
  const auto v1 = round_down((v0 * 1.442695f));
  const auto v2 = (v0 - (v1 * 0.6931472f));
  const auto v3 = (v2 * v2);
  const auto v4 = ((-0.0051892633f * v3) + 0.020145912f);
  const auto v5 = ((((v4 * v3) + -0.05357845f) * v3) + 0.13329387f);
  const auto v6 = ((v2 * v3) * ((v5 * v3) + -0.33333203f));
  const auto v7 = (v6 + v2);
  const auto v8 = (1.0f - v7);
  const auto v9 = reinterpret(((2.0f * v1) + 8.388735e+06f));
  const auto v10 = (reinterpret((v9 << 23)) * (1.0f + v7));
  const auto v11 = select((v1 > 0.0f), (1.0f - (2.0f * (v8 / (v10 + v8)))), v7);
  const auto v12 = (reinterpret(v11) | (reinterpret(x) & -2147483648));
  return reinterpret(v12);
}

JAXACT_INLINE inline Values tanh_slope(const Values& x) {
  const auto v0 = at_least(negate(magnitude((2.0f * x))), -131.00482f);
  const auto v1 = nearest((v0 * 1.442695f));
  const auto v2 = ((v0 - (v1 * 0.69314575f)) - (v1 * 1.4286068e-06f));
  const auto v3 = (((0.0013882649f * v2) + 0.00836659f) * v2);
  const auto v4 = (((v3 + 0.0416672f) * v2) + 0.16666543f);
  const auto v5 = ((v2 * v2) * ((v4 * v2) + 0.49999997f));
  const auto v6 = (at_least((v1 + 2.0f), -127.0f) + 8.388735e+06f);
  const auto v7 = ((1.0f + (v5 + v2)) * reinterpret((reinterpret(v6) << 23)));
  const auto v8 = (1.0f + (v7 * (0.5f + (v7 / 16.0f))));
  return (v7 / v8);
}

const Kernel tanh_kernel("tanh", plan_value<tanh_value>);
const Kernel tanh_grad_kernel("tanh_grad", plan_gradient<tanh_slope, Use::kSlope>);

}  // namespace

Loop* value_loop(Index number) {
  if (number == 2951491362) return loop<celu_value, Use::kValue>;
  if (number == 1484419521) return loop<elu_value, Use::kValue>;
  if (number == 546224245) return loop<gelu_value, Use::kValue>;
  if (number == 2535213321) return loop<gelu_approximate_value, Use::kValue>;
  if (number == 380246035) return loop<hard_sigmoid_value, Use::kValue>;
  if (number == 1309789414) return loop<hard_swish_value, Use::kValue>;
  if (number == 1518172924) return loop<hard_tanh_value, Use::kValue>;
  if (number == 1530279054) return loop<leaky_relu_value, Use::kValue>;
  if (number == 149884668) return loop<log_sigmoid_value, Use::kValue>;
  if (number == 3900031794) return loop<mish_value, Use::kValue>;
  if (number == 1195974616) return loop<relu_value, Use::kValue>;
  if (number == 2516019693) return loop<relu6_value, Use::kValue>;
  if (number == 4294277309) return loop<selu_value, Use::kValue>;
  if (number == 807548523) return loop<sigmoid_value, Use::kValue>;
  if (number == 4142891481) return loop<silu_value, Use::kValue>;
  if (number == 2398166938) return loop<softrelu_value, Use::kValue>;
  if (number == 874243715) return loop<tanh_value, Use::kValue>;
  return nullptr;
}

Loop* gradient_loop(Index number) {
  if (number == 2951491362) return loop<celu_slope, Use::kSlope>;
  if (number == 1484419521) return loop<elu_slope, Use::kSlope>;
  if (number == 546224245) return loop<gelu_slope, Use::kSlope>;
  if (number == 2535213321) return loop<gelu_approximate_slope, Use::kSlope>;
  if (number == 380246035) return loop<hard_sigmoid_slope, Use::kPiecewiseSlope>;
  if (number == 1309789414) return loop<hard_swish_slope, Use::kSlope>;
  if (number == 1518172924) return loop<hard_tanh_slope, Use::kPiecewiseSlope>;
  if (number == 1530279054) return loop<leaky_relu_slope, Use::kPiecewiseSlope>;
  if (number == 149884668) return loop<log_sigmoid_slope, Use::kSlope>;
  if (number == 3900031794) return loop<mish_slope, Use::kSlope>;
  if (number == 1195974616) return loop<relu_slope, Use::kPiecewiseSlope>;
  if (number == 2516019693) return loop<relu6_slope, Use::kPiecewiseSlope>;
  if (number == 4294277309) return loop<selu_slope, Use::kSlope>;
  if (number == 807548523) return loop<sigmoid_slope, Use::kSlope>;
  if (number == 4142891481) return loop<silu_slope, Use::kSlope>;
  if (number == 2398166938) return loop<softrelu_slope, Use::kSlope>;
  if (number == 874243715) return loop<tanh_slope, Use::kSlope>;
  return nullptr;
}

}  // namespace jaxact
