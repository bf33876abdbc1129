/* Elementary functions on vectors, since compilers do not vectorise libm. Tests hold each to a few ulps. */
#ifndef VECTOR_MATH_H
#define VECTOR_MATH_H

#include "vector.h"

#define MANTISSA_BITS BY_WIDTH(52, 23)
#define EXPONENT_BIAS BY_WIDTH(1023, 127)
/* Adding this rounds to a whole number, and leaves that number in the low bits. */
#define ROUNDER ((real)BY_WIDTH(0x1.8p52, 0x1.8p23))
/* ln 2 in two parts, the first of which multiplies exactly. */
#define LN2_HIGH ((real)BY_WIDTH(0x1.62e42feep-1, 0x1.62ep-1))
#define LN2_LOW ((real)BY_WIDTH(0x1.a39ef35793c76p-33, 0x1.0bfbe8p-15))

/* Even and odd terms run side by side, which halves the latency. */
INLINE vec polynomial(vec x, const real *c, int terms) {
    const vec square = x * x;
    vec high = splat(c[terms - 1]), low = splat(c[terms - 2]);
    UNROLLED for (int i = terms - 3; i >= 0; i -= 2) {
        high = high * square + c[i];
        if (i > 0) low = low * square + c[i - 1];
    }
    return terms % 2 ? low * x + high : high * x + low;
}

INLINE vec two_to_the(vec whole) { return (vec)(((mask)(whole + ROUNDER) + EXPONENT_BIAS) << MANTISSA_BITS); }
INLINE vec nearest(vec x) { return (x + ROUNDER) - ROUNDER; }

/* Splits exp(x) into 2^k (1 + q), and returns q. */
INLINE vec exp_parts(vec x, vec *k) {
    static const real taylor[] = {
        1. / 2,     1. / 6,      1. / 24,      1. / 120,      1. / 720,       1. / 5040,
        1. / 40320, 1. / 362880, 1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800,
    };
    *k = nearest(x * (real)1.4426950408889634);
    const vec r = (x - *k * LN2_HIGH) - *k * LN2_LOW;
    return r + r * r * polynomial(r, taylor, BY_WIDTH(12, 6));
}

INLINE vec v_exp(vec x) {
    vec k;
    const vec q = exp_parts(v_at_least(v_at_most(x, BY_WIDTH(710, 89)), BY_WIDTH(-746, -104)), &k);
    const vec half = nearest(k * (real)0.5); /* two factors reach overflow and the subnormals */
    return (1 + q) * two_to_the(half) * two_to_the(k - half);
}

/* For |x| up to 40. */
INLINE vec bounded_expm1(vec x) {
    vec k;
    const vec q = exp_parts(x, &k), scale = two_to_the(k);
    return scale * q + (scale - 1);
}

INLINE vec v_expm1(vec x) {
    return v_select((mask)(x > splat(40)), v_exp(x), bounded_expm1(v_at_least(v_at_most(x, 40), -40)));
}

/* With |x| = k ln(2)/2 + r, tanh r is q/p by Lambert's continued fraction, and exp(2|x|) = 2^k (p + q)/(p - q).
   So one division serves both. */
INLINE vec v_tanh(vec x) {
    const vec a = v_at_most(v_abs(x), 20), rounded = a * (real)2.8853900817779268 + (ROUNDER + EXPONENT_BIAS - 1);
    const vec k = rounded - (ROUNDER + EXPONENT_BIAS - 1), half_scale = (vec)((mask)rounded << MANTISSA_BITS);
    const vec r = a - k * (real)0.34657359027997264, z = r * r; /* tanh is flat where k is large */
#if REAL_BITS == 64
    const vec q = r + r * z * (4. / 33 + z * (1. / 495)), p = 1 + z * (5. / 11 + z * (2. / 99 + z * (1. / 10395)));
#else
    const vec q = r + r * z * (1.f / 15), p = 1 + z * 0.4f;
#endif
    const vec above = (half_scale - (real)0.5) * (p + q) + q;
    return v_with_sign(above / (above + (p - q)), x);
}

INLINE vec v_log(vec x) {
    static const real series[] = {2. / 3,  2. / 5,  2. / 7,  2. / 9,  2. / 11,
                                  2. / 13, 2. / 15, 2. / 17, 2. / 19, 2. / 21};
    const mask tiny = (mask)(x < splat((real)0x1p-100));
    const mask bits = (mask)v_select(tiny, x * (real)0x1p60, x);
    /* x = 2^k m, with m between the roots of a half and of two */
    const mask biased = (bits + ((mask)splat(1) - (mask)splat((real)0.7071067811865476))) >> MANTISSA_BITS;
    const vec m = (vec)(bits - ((biased - EXPONENT_BIAS) << MANTISSA_BITS));
    const vec k = (vec)(biased + (mask)splat(ROUNDER)) - (ROUNDER + EXPONENT_BIAS) - 60 * v_truth(tiny);
    const vec f = m - 1, s = f / (2 + f), z = s * s;
    const vec result =
        k * LN2_HIGH + (f - s * (f - z * polynomial(z, series, BY_WIDTH(10, 5))) + k * LN2_LOW);
    const vec special =
        v_select((mask)(x == splat(0)), splat(-INFINITY), v_select((mask)(x < splat(0)), splat(NAN), x));
    return v_select((mask)(x > splat(0)) & (mask)(x < splat(INFINITY)), result, special);
}

INLINE vec v_log1p(vec x) {
    const vec u = 1 + x, lost = (x - (u - 1)) / u;
    return v_log(u) + v_select((mask)(lost == lost), lost, splat(0));
}

/* Chebyshev fits: of erf(x)/x in x^2 below 1, and of exp(x^2) erfc(x) in 1/(x + 2) - 1/4 above. */
INLINE vec v_erf(vec x) {
#if REAL_BITS == 64
    static const real near[] = {
        1.1283791670955126,     -0.37612638903183543,    0.11283791670945006,    -0.02686617064323777,
        0.0052239776071164225,  -0.0008548325975389692,  0.00012055294904839707, -1.492473690741966e-05,
        1.6447424703317362e-06, -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10,
    };
    static const real far[] = {
        0.2553956763105057,  1.708743389655834,   3.866531107879802,   5.054629185005612,
        0.9556204548240508,  -7.165400820941389,  -3.4698982315685205, 16.088712994391187,
        2.8542667062102476,  -45.7086789412631,   28.89912445218672,   115.93361526636036,
        -237.67173049181665, -124.78405966087504, 1113.014517279472,   239.24359154423945,
    };
#else
    static const real near[] = {1.12837917, -0.376126267, 0.112835947, -0.026854212,
                                0.00518908742, -0.000801686429, 7.87587506e-05};
    static const real far[] = {0.255395676, 1.70874396,  3.86653122, 5.05397159,
                               0.95548717,  -6.97460749, -3.4323474};
#endif
    const vec a = v_at_most(v_abs(x), BY_WIDTH(6, 4)), square = a * a;
    const vec below = a * polynomial(square, near, BY_WIDTH(12, 7));
    const vec above = 1 - v_exp(-square) * polynomial(1 / (a + 2) - (real)0.25, far, BY_WIDTH(16, 7));
    return v_with_sign(v_select((mask)(a < splat(1)), below, above), x);
}

/* sin(x + quarter * pi/2), for a quarter of 0 or 1. */
INLINE vec shifted_sin(vec x, int quarter) {
    static const real taylor[] = {
        -1. / 6, 1. / 120, -1. / 5040, 1. / 362880, -1. / 39916800, 1. / 6227020800, -1. / 1307674368000,
        1. / 355687428096000, -1. / 121645100408832000., 1. / 5.109094217170944e19,
    };
    static const real pi[] = {
        BY_WIDTH(0x1.921fb54p+1, 0x1.92p+1),
        BY_WIDTH(0x1.10b46118p-29, 0x1.fb4p-11),
        BY_WIDTH(0x1.313198ap-60, 0x1.444p-23),
        BY_WIDTH(0x1.701b839a252p-91, 0x1.68c234p-38),
    };
    const vec rounded = (x * (real)0.3183098861837907 + (real)0.5 * (real)quarter) + ROUNDER;
    const vec k = (rounded - ROUNDER) - (real)0.5 * (real)quarter;
    const vec r = (((x - k * pi[0]) - k * pi[1]) - k * pi[2]) - k * pi[3], z = r * r;
    const vec value = r + r * z * polynomial(z, taylor, BY_WIDTH(10, 6));
    vec result = (vec)((mask)value ^ ((mask)rounded << (REAL_BITS - 1)));
    const mask far = (mask)(v_abs(x) > splat(BY_WIDTH(1e6, 1e4)));
    word any = 0;
    UNROLLED for (int i = 0; i < LANES; i++) any |= far[i];
    if (any) /* k pi is no longer exact */
        for (int i = 0; i < LANES; i++)
            if (far[i]) result[i] = quarter ? cos(x[i]) : sin(x[i]);
    return result;
}

INLINE vec v_sin(vec x) { return shifted_sin(x, 0); }
INLINE vec v_cos(vec x) { return shifted_sin(x, 1); }

#endif
