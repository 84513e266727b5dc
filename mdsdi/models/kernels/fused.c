/* The ConvNet's two passes on 28 px images, ordered so that a CPU seldom waits for memory.
 *
 * Blocks 0 and 1 and every norm take one image at a time, which fits the cache. Blocks 2 and 3 are Winograd's products
 * over all rows. Maps are channels-last. fused.py defines `real`, the sizes not set here, and the four matrices.
 */
#pragma GCC optimize("no-predictive-commoning") /* it would pass a convolution's pixels through the stack */
#include <math.h>
#include <string.h>

#if defined(__AVX512F__)
enum { VECTOR_BYTES = 64, PANEL = 2 }; /* PANEL vectors × 14 rows of sums fill the registers */
#elif defined(__AVX__)
enum { VECTOR_BYTES = 32, PANEL = 1 };
#else
enum { VECTOR_BYTES = 16, PANEL = 2 };
#endif
typedef real vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real)), may_alias));

enum { LANES = VECTOR_BYTES / sizeof(real), CACHE_LINE = 64 / sizeof(real) };
enum { FULL = 28, HALF = 14, WIDE = 2 * WIDTH, TILES = 4, IMAGE = (FULL + 2) * (FULL + 2) * CHANNELS };

typedef struct { real *kernel, *norm; } Block; /* `norm` is the convolution's bias, the gain and the offset */
typedef struct { real values[FULL][FULL][WIDTH]; } Full;
typedef struct { real values[FULL + 2][FULL + 2][WIDTH]; } PaddedFull;
typedef struct { real values[HALF][HALF][WIDE]; } Half;
typedef struct { real values[HALF + 2][HALF + 2][WIDE]; } PaddedHalf;
typedef struct { real mean[WIDE], inverse[WIDE]; } Moments; /* of each channel's group; `inverse` is 1 / deviation */
typedef struct { Half maps; Moments moments; } Kept;        /* what a norm was given */

#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(64)))
#define UNROLLED _Pragma("GCC unroll 16")
#define EACH(index, count) for (long index = 0; index < (count); index++)
#define EACH_CHANNEL _Pragma("omp simd simdlen(16)") for (int c = 0; c < channels; c++)

static const real TO_POINTS[] = TO_POINTS_VALUES, TO_POINTS_T[] = TO_POINTS_T_VALUES;
static const real BACK[] = BACK_VALUES, BACK_T[] = BACK_T_VALUES;

/* ---- Matrix products ---- */

/* Steps between rows, columns and segments. A convolution's sum runs over several segments of an image. */
typedef struct { const real *at; long row, column, segment; } Left;
typedef struct { const real *at; long row, segment; } Right;
typedef struct { real *at; long row; int add; } Result;
typedef struct { int any; const real *at[3]; } Ahead; /* memory to fetch meanwhile */
#define NOTHING (Ahead){0}

/* `rows` is a multiple of `together`. */
INLINE void multiply(int together, long rows, long columns, long segments, long depth, Left a, Right b, Result to,
                     Ahead ahead) {
    for (long j = 0; j < columns; j += PANEL * LANES)
        for (long i = 0; i < rows; i += together) {
            vector sums[HALF][PANEL];
            UNROLLED EACH(r, together) UNROLLED EACH(v, PANEL) sums[r][v] = (vector){0};
            EACH(segment, segments) {
                const real *left = a.at + i * a.row + segment * a.segment, *right = b.at + j + segment * b.segment;
                EACH(k, depth) {
                    if (ahead.any && k % 8 == 0) /* at this pace, a product fetches all that the next one needs */
                        UNROLLED EACH(n, 3) __builtin_prefetch(ahead.at[n] += CACHE_LINE, 0, 2);
                    vector row[PANEL];
                    UNROLLED EACH(v, PANEL) row[v] = ((const vector *)(right + k * b.row))[v];
                    UNROLLED EACH(r, together) UNROLLED EACH(v, PANEL)
                        sums[r][v] += left[r * a.row + k * a.column] * row[v];
                }
            }
            UNROLLED EACH(r, together) UNROLLED EACH(v, PANEL) {
                vector *result = (vector *)(to.at + (i + r) * to.row + j) + v;
                if (to.add) sums[r][v] += *result;
                *result = sums[r][v];
            }
        }
}

/* ---- Block 0. The image is padded, and the kernel is [3, 3, CHANNELS, WIDTH]. ---- */

enum { IMAGE_LINE = (FULL + 2) * CHANNELS };

static void convolve(const real *image, const real *kernel, Full *maps) {
    EACH(y, FULL)
        multiply(HALF, FULL, WIDTH, 3, 3 * CHANNELS, (Left){image + y * IMAGE_LINE, CHANNELS, 1, IMAGE_LINE},
                 (Right){kernel, WIDTH, 3 * CHANNELS * WIDTH}, (Result){maps->values[y][0], WIDTH}, NOTHING);
}

static void add_kernel_gradient(const real *image, const PaddedFull *slopes, real *kernel) {
    EACH(y, 3)
        multiply(CHANNELS <= 4 ? 3 * CHANNELS : 3, 3 * CHANNELS, WIDTH, FULL, FULL,
                 (Left){image + y * IMAGE_LINE, 1, CHANNELS, IMAGE_LINE},
                 (Right){slopes->values[1][1], WIDTH, (FULL + 2) * WIDTH},
                 (Result){kernel + y * 3 * CHANNELS * WIDTH, WIDTH, 1}, NOTHING);
}

/* ---- Block 1, of stride 2. Two lines of output take five products with the five lines a to e of its input:
 *
 *     (a - c) TOP + b MIDDLE + c ENDS    and    (e - c) BOTTOM + d MIDDLE + c ENDS,    where ENDS = TOP + BOTTOM.
 */

enum { TOP, MIDDLE, BOTTOM, ENDS }; /* the kernel's lines, each [3, WIDTH, WIDE] */
enum { PAIRS = HALF / 2, TAPS = 3 * WIDTH * WIDE, LINE = (FULL + 2) * WIDTH, SLOPES_LINE = (HALF + 2) * WIDE };

#define ALONG(count) _Pragma("omp simd simdlen(16)") for (int x = 0; x < (count); x++)
#define EACH_END for (int end = TOP; end <= BOTTOM; end += BOTTOM)

/* a - c or e - c, for every pair. */
static void end_minus_centre(const PaddedFull *input, int end, real (*differences)[LINE]) {
    EACH(pair, PAIRS) {
        const real *outer = input->values[4 * pair + 2 * end][0], *centre = input->values[4 * pair + 2][0];
        ALONG(LINE) differences[pair][x] = outer[x] - centre[x];
    }
}

static void halve_line(const real *line, const real *taps, real *output, int add) {
    multiply(HALF, HALF, WIDE, 1, 3 * WIDTH, (Left){line, 2 * WIDTH, 1}, (Right){taps, WIDE},
             (Result){output, WIDE, add}, NOTHING);
}

static void halve(const PaddedFull *input, const real *kernel, Half *maps) {
    real differences[PAIRS][LINE] ALIGNED;
    EACH(pair, PAIRS) {
        halve_line(input->values[4 * pair + 2][0], kernel + ENDS * TAPS, maps->values[2 * pair][0], 0);
        memcpy(maps->values[2 * pair + 1], maps->values[2 * pair], sizeof maps->values[0]);
    }
    EACH(y, HALF) halve_line(input->values[2 * y + 1][0], kernel + MIDDLE * TAPS, maps->values[y][0], 1);
    EACH_END {
        end_minus_centre(input, end, differences);
        EACH(pair, PAIRS) halve_line(differences[pair], kernel + end * TAPS, maps->values[2 * pair + end / 2][0], 1);
    }
}

static void add_line_gradient(const real *slopes, const real *transposed_taps, real *of_line) {
    multiply(HALF, HALF, 3 * WIDTH, 1, WIDE, (Left){slopes, WIDE, 1}, (Right){transposed_taps, 3 * WIDTH},
             (Result){of_line, 2 * WIDTH, 1}, NOTHING);
}

static void add_taps_gradient(long count, const real *lines, long step, const real *slopes, long slopes_step,
                              real *of_taps) {
    multiply(12, 3 * WIDTH, WIDE, count, HALF, (Left){lines, 1, 2 * WIDTH, step}, (Right){slopes, WIDE, slopes_step},
             (Result){of_taps, WIDE, 1}, NOTHING);
}

/* Adds to `of_input` and `of_kernel`. */
static void halve_back(const PaddedFull *input, const real *kernel, const PaddedHalf *slopes, PaddedFull *of_input,
                       real *of_kernel) {
    real differences[PAIRS][LINE] ALIGNED, both[PAIRS][HALF * WIDE] ALIGNED;
    EACH(pair, PAIRS) {
        const real *upper = slopes->values[2 * pair + 1][1], *lower = upper + SLOPES_LINE;
        ALONG(HALF * WIDE) both[pair][x] = upper[x] + lower[x];
        add_line_gradient(both[pair], kernel + ENDS * TAPS, of_input->values[4 * pair + 2][0]);
    }
    add_taps_gradient(PAIRS, input->values[2][0], 4 * LINE, both[0], HALF * WIDE, of_kernel + ENDS * TAPS);
    EACH(y, HALF) add_line_gradient(slopes->values[y + 1][1], kernel + MIDDLE * TAPS, of_input->values[2 * y + 1][0]);
    add_taps_gradient(HALF, input->values[1][0], 2 * LINE, slopes->values[1][1], SLOPES_LINE,
                      of_kernel + MIDDLE * TAPS);
    EACH_END {
        const real *own = slopes->values[1 + end / 2][1];
        end_minus_centre(input, end, differences);
        add_taps_gradient(PAIRS, differences[0], LINE, own, 2 * SLOPES_LINE, of_kernel + end * TAPS);
        EACH(pair, PAIRS) {
            real of_difference[LINE] ALIGNED = {0};
            real *outer = of_input->values[4 * pair + 2 * end][0], *centre = of_input->values[4 * pair + 2][0];
            add_line_gradient(own + 2 * pair * SLOPES_LINE, kernel + end * TAPS, of_difference);
            ALONG(LINE) outer[x] += of_difference[x], centre[x] -= of_difference[x];
        }
    }
}

/* ---- Blocks 2 and 3, by Winograd's method. Points are [POINTS², rows, TILES, WIDE], with gaps. ---- */

/* The values from one point to the next. Without the gap, all points would share a few sets of the cache. */
INLINE long points_apart(long rows) { return (rows * TILES + 1) * WIDE; }

INLINE void transform(const real *matrix, int outs, int ins, const real *from, long from_step, real *to, long to_step,
                      int add) {
    for (int c = 0; c < WIDE; c += LANES) {
        vector values[POINTS];
        UNROLLED EACH(i, ins) values[i] = *(const vector *)(from + i * from_step + c);
        UNROLLED EACH(o, outs) {
            vector sum = {0}, *result = (vector *)(to + o * to_step + c);
            if (add) sum = *result;
            UNROLLED EACH(i, ins) sum += matrix[o * ins + i] * values[i];
            *result = sum;
        }
    }
}

INLINE void fetch_line(const real *points, long apart) {
    EACH(p, POINTS) for (int c = 0; c < WIDE; c += CACHE_LINE) __builtin_prefetch(points + p * apart + c, 0, 2);
}

/* From tiles of `size` pixels a side, in maps whose lines hold `pitch` pixels. */
INLINE void spread(const real *matrix, int size, const real *maps, long pitch, real *points, long apart) {
    real half[POINTS][POINTS][WIDE] ALIGNED;
    EACH(tile, TILES) {
        const real *corner = maps + (tile / 2 * pitch + tile % 2) * TILE * WIDE;
        EACH(x, size) transform(matrix, POINTS, size, corner + x * WIDE, pitch * WIDE, half[0][x], POINTS * WIDE, 0);
        EACH(y, POINTS) {
            real *line = points + y * POINTS * apart + tile * WIDE;
            fetch_line(line + WIDE, apart);
            transform(matrix, POINTS, size, half[y][0], WIDE, line, apart, 0);
        }
    }
}

/* The other way. Tiles larger than TILE overlap, so they are added to what is there. */
INLINE void collect(const real *matrix, int size, const real *points, long apart, real *maps, long pitch) {
    real half[POINTS][POINTS][WIDE] ALIGNED;
    EACH(tile, TILES) {
        real *corner = maps + (tile / 2 * pitch + tile % 2) * TILE * WIDE;
        EACH(y, POINTS) {
            const real *line = points + y * POINTS * apart + tile * WIDE;
            fetch_line(line + WIDE, apart);
            transform(matrix, size, POINTS, line, apart, half[y][0], WIDE, 0);
        }
        EACH(x, size)
            transform(matrix, size, POINTS, half[0][x], POINTS * WIDE, corner + x * WIDE, pitch * WIDE, size > TILE);
    }
}

static void multiply_points(const real *points, const real *kernels, long rows, real *products) {
    long apart = points_apart(rows);
    EACH(p, POINTS * POINTS) {
        const real *own = points + p * apart, *kernel = kernels + p * WIDE * WIDE;
        real *product = products + p * apart;
        multiply(8, rows * TILES, WIDE, 1, WIDE, (Left){own, WIDE, 1}, (Right){kernel, WIDE}, (Result){product, WIDE},
                 (Ahead){1, {own + apart, kernel + WIDE * WIDE, product + apart}});
    }
}

static void add_kernel_gradients(const real *points, const real *slopes, long rows, real *kernels) {
    long apart = points_apart(rows);
    EACH(p, POINTS * POINTS) {
        const real *own = points + p * apart, *slope = slopes + p * apart;
        real *kernel = kernels + p * WIDE * WIDE;
        multiply(8, WIDE, WIDE, 1, rows * TILES, (Left){own, 1, WIDE}, (Right){slope, WIDE}, (Result){kernel, WIDE, 1},
                 (Ahead){1, {own + apart, slope + apart, kernel + WIDE * WIDE}});
    }
}

/* ---- The bias, ReLU and GroupNorm. Their output, and its gradient, lie inside a padded image. ---- */

#define EACH_VALUE EACH(y, side) EACH(x, side) EACH_CHANNEL
#define GIVEN (maps[(y * side + x) * channels + c] + norm[c])
#define INSIDE padded[((y + 1) * (side + 2) + x + 1) * channels + c]

INLINE real relu(real value) { return value < 0 ? 0 : value; } /* a NaN stays, so that divergence shows */

/* Gives each channel its group's mean, from sums over the pixels, each times its weight if there are any. */
static void group_means(int side, int channels, const real *sums, const real *weights, double *means) {
    int size = channels / GROUPS;
    for (int first = 0; first < channels; first += size) {
        double sum = 0;
        EACH(c, size) sum += (double)sums[first + c] * (weights ? weights[first + c] : 1);
        EACH(c, size) means[first + c] = sum / (side * side * size);
    }
}

INLINE void normalise(int side, int channels, const real *maps, const real *norm, Moments *moments, real *padded) {
    const real *gain = norm + channels, *offset = gain + channels;
    real sums[WIDE] = {0}, squares[WIDE] = {0}, scale[WIDE], shift[WIDE];
    double mean[WIDE], mean_square[WIDE];
    EACH_VALUE {
        real value = relu(GIVEN);
        sums[c] += value, squares[c] += value * value;
    }
    group_means(side, channels, sums, 0, mean);
    group_means(side, channels, squares, 0, mean_square);
    EACH_CHANNEL {
        moments->mean[c] = mean[c];
        moments->inverse[c] = 1 / sqrt(relu(mean_square[c] - mean[c] * mean[c]) + EPSILON);
        scale[c] = gain[c] * moments->inverse[c], shift[c] = offset[c] - scale[c] * mean[c];
    }
    EACH_VALUE INSIDE = relu(GIVEN) * scale[c] + shift[c];
}

/* Turns the output's gradient into the input's, in place, and adds to the gradient of `norm`. */
INLINE void normalise_back(int side, int channels, const real *maps, const real *norm, const Moments *moments,
                           real *padded, real *of_norm) {
    const real *gain = norm + channels, *mean = moments->mean, *inverse = moments->inverse;
    real of_bias[WIDE] = {0}, of_gain[WIDE] = {0}, of_offset[WIDE] = {0}, direct[WIDE], slope[WIDE], constant[WIDE];
    double through_mean[WIDE], through_deviation[WIDE];
    EACH_VALUE of_offset[c] += INSIDE, of_gain[c] += INSIDE * (relu(GIVEN) - mean[c]);
    EACH_CHANNEL of_gain[c] *= inverse[c];
    group_means(side, channels, of_offset, gain, through_mean);
    group_means(side, channels, of_gain, gain, through_deviation);
    EACH_CHANNEL {
        direct[c] = gain[c] * inverse[c], slope[c] = -through_deviation[c] * inverse[c] * inverse[c];
        constant[c] = -through_mean[c] * inverse[c] - slope[c] * mean[c];
    }
    EACH_VALUE {
        real value = GIVEN, gradient = INSIDE * direct[c] + value * slope[c] + constant[c];
        INSIDE = value <= 0 ? 0 : gradient;
        of_bias[c] += INSIDE;
    }
    EACH_CHANNEL {
        of_norm[c] += of_bias[c];
        of_norm[channels + c] += of_gain[c];
        of_norm[2 * channels + c] += of_offset[c];
    }
}

/* ---- The passes. `rows` is even, `images` are padded, `kept` is [3, rows]; `points` holds two blocks'. ---- */

#define FLAT(image) (&(image).values[0][0][0])

/* Its maps are large and cheap, so the backward pass computes them again. */
static void first_block(const real *image, Block block, Full *maps, Moments *moments, PaddedFull *output) {
    convolve(image, block.kernel, maps);
    normalise(FULL, WIDTH, FLAT(*maps), block.norm, moments, FLAT(*output));
}

void forward(long rows, const real *images, const Block *blocks, Kept *kept, real *points, real *products,
             real (*features)[WIDE]) {
    Full first ALIGNED;
    PaddedFull second ALIGNED = {0};
    PaddedHalf output ALIGNED = {0};
    Moments moments;
    long apart = points_apart(rows);
    for (int block = 1; block <= 3; block++, points += POINTS * POINTS * apart) {
        EACH(row, rows) {
            Kept *own = kept++;
            if (block == 1) {
                first_block(images + row * IMAGE, blocks[0], &first, &moments, &second);
                halve(&second, blocks[1].kernel, &own->maps);
            } else {
                collect(BACK, TILE, products + row * TILES * WIDE, apart, FLAT(own->maps), HALF);
            }
            normalise(HALF, WIDE, FLAT(own->maps), blocks[block].norm, &own->moments, FLAT(output));
            if (block < 3) {
                spread(TO_POINTS, POINTS, FLAT(output), HALF + 2, points + row * TILES * WIDE, apart);
            } else {
                real sums[WIDE] = {0};
                EACH(y, HALF) EACH(x, HALF) EACH(c, WIDE) sums[c] += output.values[y + 1][x + 1][c];
                EACH(c, WIDE) features[row][c] = sums[c] / (HALF * HALF);
            }
        }
        if (block < 3) multiply_points(points, blocks[block + 1].kernel, rows, products);
    }
}

/* Blocks 1 and 0 for one image, from the gradient of block 1's maps. */
static void first_blocks_back(const real *image, const Block *blocks, const PaddedHalf *slopes, PaddedFull *output,
                              const Block *gradients) {
    Full maps ALIGNED;
    PaddedFull earlier ALIGNED = {0};
    Moments moments;
    first_block(image, blocks[0], &maps, &moments, output);
    halve_back(output, blocks[1].kernel, slopes, &earlier, gradients[1].kernel);
    normalise_back(FULL, WIDTH, FLAT(maps), blocks[0].norm, &moments, FLAT(earlier), gradients[0].norm);
    add_kernel_gradient(image, &earlier, gradients[0].kernel);
}

/* Adds to `gradients`. The kernels of blocks 1 to 3 come transposed, and `scratch` is as large as `points`. */
void backward(long rows, const real *images, const Block *blocks, const Kept *kept, const real *points, real *scratch,
              const real (*of_features)[WIDE], const Block *gradients) {
    PaddedFull second ALIGNED = {0};
    PaddedHalf slopes ALIGNED;
    long apart = points_apart(rows), all = POINTS * POINTS * apart;
    real *of_products = scratch, *of_points = scratch + all;
    for (int block = 3; block >= 1; block--) {
        EACH(row, rows) {
            const Kept *own = &kept[(block - 1) * rows + row];
            if (block == 3) {
                EACH(y, HALF) EACH(x, HALF) EACH(c, WIDE)
                    slopes.values[y + 1][x + 1][c] = of_features[row][c] * (real)(1.0 / (HALF * HALF));
            } else {
                memset(&slopes, 0, sizeof slopes);
                collect(TO_POINTS_T, POINTS, of_points + row * TILES * WIDE, apart, FLAT(slopes), HALF + 2);
            }
            normalise_back(HALF, WIDE, FLAT(own->maps), blocks[block].norm, &own->moments, FLAT(slopes),
                           gradients[block].norm);
            if (block > 1) spread(BACK_T, TILE, slopes.values[1][1], HALF + 2, of_products + row * TILES * WIDE, apart);
            else first_blocks_back(images + row * IMAGE, blocks, &slopes, &second, gradients);
        }
        if (block > 1) {
            add_kernel_gradients(points + (block - 2) * all, of_products, rows, gradients[block].kernel);
            multiply_points(of_products, blocks[block].kernel, rows, of_points);
        }
    }
}
