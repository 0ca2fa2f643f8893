// Computes only those logits that a draw can depend on. screen.py explains the sketch that finds them.
#include <omp.h>

#include <functional>
#include <numeric>

#include "jobs.h"
#include "noise.h"
#include "projection.h"

namespace qmoe {
namespace {

// An estimate is further off than this many deviations with a chance of at most exp(-8.5^2 / 2) = 2e-16.
constexpr float kDeviations = 8.5f;
// A logit may be rounded to bfloat16 twice: as it is stored, and as the model scales it.
constexpr float kRounding = 0x1.1p-7f;

// `_Sketch` in screen.py.
struct Sketch {
  const Format* format;
  const char* codes;
  const float *steps, *means, *spreads, *lifts;
  float slack, scale;
};

// One row's draw: among its `keep` greatest logits, or else by logit times `factor` plus noise.
struct Draw {
  int64_t keep;
  float factor;
  Noise noise;
  // A logit is within `step * radius + slack` of `base + step * (product + lift)`.
  float base = 0, lift = 0, radius = 0, slack = 0;

  QMOE_INLINE f32v estimate(f32v step, f32v product) const { return fma(step, product + lift, splat(base)); }
  QMOE_INLINE f32v doubt(f32v step) const { return fma(step, splat(radius), splat(slack)); }
};

class Screen {
 public:
  Screen(const Sketch& sketch, const Projection& head, int64_t vocabulary, std::vector<Draw> draws,
         DType dtype, char* out)
      : sketch_(sketch), head_(head), vocabulary_(vocabulary), draws_(draws), dtype_(dtype), out_(out) {}

  // The likeliest panels set each row's bar. Then come all other tokens that could reach it.
  // Returns how many logits were computed, or -1 if one lay further from its estimate than it can.
  int64_t run(const char* x) {
    estimate_all(x);
    const std::vector<Job> likeliest = likeliest_panels();
    std::vector<float> scores(likeliest.size() * kPanel, -kInfinity);
    if (!compute(likeliest, scores.data())) return -1;

    std::vector<Job> others;
    auto first = scores.begin();
    for (const Job& job : likeliest) panel_most_[job.row * panels_ + job.first / kPanel] = NAN;
    for (int64_t row = 0; row < rows_; first += leading(row++) * kPanel) {
      const auto bar = first + std::clamp<int64_t>(draws_[row].keep, 1, leading(row) * kPanel) - 1;
      std::nth_element(first, bar, first + leading(row) * kPanel, std::greater{});
      for (int64_t panel = 0; panel < panels_; ++panel)
        if (panel_most_[row * panels_ + panel] >= *bar) add_contenders(others, row, panel, *bar);
    }
    compute(others, nullptr);
    int64_t count = likeliest.size() * kPanel;
    for (const Job& job : others) count += job.is_panel ? kPanel : 1;
    return count;
  }

 private:
  // One token's logit, or those of the panel that it starts.
  struct Job {
    int64_t row, first;
    bool is_panel;
  };

  int64_t leading(int64_t row) const { return std::clamp<int64_t>(draws_[row].keep, 1, panels_); }

  std::vector<Job> likeliest_panels() const {
    std::vector<Job> jobs;
    std::vector<int64_t> order(panels_);
    for (int64_t row = 0; row < rows_; ++row) {
      const float* likely = &panel_likely_[row * panels_];
      std::iota(order.begin(), order.end(), 0);
      std::partial_sort(order.begin(), order.begin() + leading(row), order.end(),
                        [=](auto a, auto b) { return likely[a] > likely[b]; });
      for (int64_t i = 0; i < leading(row); ++i) jobs.push_back({row, order[i] * kPanel, true});
    }
    return jobs;
  }

  // Only float weights can be read a row at a time.
  void add_contenders(std::vector<Job>& jobs, int64_t row, int64_t panel, float bar) const {
    if (head_.format.element != Element::FLOAT) return jobs.push_back({row, panel * kPanel, true});
    for (int64_t token = panel * kPanel; token < std::min((panel + 1) * kPanel, vocabulary_); ++token)
      if (most_.get()[row * panels_ * kPanel + token] >= bar) jobs.push_back({row, token, false});
  }

  char* rough_row(int64_t row) const { return rough_rows_.get() + row * rough_.inputs.row_bytes; }
  char* exact_row(int64_t row) const { return exact_rows_.get() + row * head_.inputs.row_bytes; }

  // The input is rounded at random to levels that int8 holds, so that its error too has no bias.
  template <class T>
  void prepare(int64_t row, const T* x, float* values) {
    const int64_t width = head_.format.columns, group = rough_.inputs.group;
    f32v base{}, lift{}, squares{}, variance{};
    for (int64_t first = 0; first < width; first += group) {
      f32v peaks = splat(0x1p-100f);
      for (int64_t k = first; k < first + group; k += kLanes) {
        const f32v input = k < width ? load(x + k, width - k) : f32v{},
                   value = input * load(sketch_.spreads + k);
        base = fma(input, load(sketch_.means + k), base), squares = fma(input, input, squares);
        lift = fma(value, load(sketch_.lifts + k), lift), variance = fma(value, value / 12, variance);
        peaks = max(abs(value), peaks);
        store(values + k, value);
      }
      const float step = reduce_max(peaks) / 127;
      for (int64_t k = first; k < first + group; k += kLanes) {
        const f32v dither = to_floats(random_lanes(0, k)) * 0x1p-23f - 0.5f;
        store(values + k, min(max(round(load(values + k) / step + dither), splat(-127)), splat(127)) * step);
        variance += 16 * step * step;  // Hoeffding's bound, for a code of 8
      }
    }
    Draw& draw = draws_[row];
    draw.base = reduce_sum(base), draw.lift = reduce_sum(lift);
    draw.radius = kDeviations * std::sqrt(reduce_sum(variance));
    draw.slack = sketch_.slack * std::sqrt(reduce_sum(squares));
    const int64_t expert = 0;
    rough_.inputs.prepare(values, DType::F32, 0, width, {}, rough_row(row));
    head_.inputs.prepare(x, dtype_, 0, width, {&expert, 1}, exact_row(row));
    T* logits = reinterpret_cast<T*>(out_) + row * vocabulary_;
    for (int64_t at = 0; at < vocabulary_; at += kLanes)
      store(logits + at, splat(-kInfinity), vocabulary_ - at);
  }

  void estimate_all(const char* x) {
    const int64_t width = head_.format.columns, padded = round_up(width, kMaxSpan);
    const Buffer<float> values(rows_ * padded);
    const char* inputs[kMaxTokens];
    for (int64_t row = 0; row < rows_; ++row) inputs[row] = rough_row(row);
    Jobs all_jobs(panels_, panels_, panels_, rows_);
#pragma omp parallel
    {
#pragma omp for
      for (int64_t row = 0; row < rows_; ++row)
        with_float_type(dtype_, [&]<class T>(T) {
          prepare(row, reinterpret_cast<const T*>(x) + row * width, values.get() + row * padded);
        });
      Jobs::Taker jobs(all_jobs);
      while (const auto job = jobs.take())
        for (int64_t panel = job.first; panel < job.first + job.count; ++panel) estimate(panel, inputs);
    }
  }

  void estimate(int64_t panel, const char* const* inputs) {
    f32v likely{}, most{};
    const Place next{0, std::min(panel + 1, panels_ - 1)};
    rough_.multiply({0, panel}, next, inputs, rows_, nullptr, [&](int row, int n, f32v product) QMOE_LAMBDA {
      const Draw& draw = draws_[row];
      const int64_t at = panel * kPanel + n;
      const f32v step = load(sketch_.steps + at), noise = draw.keep ? f32v{} : draw.noise.bounds(at);
      const f32v logit = draw.estimate(step, product), upper = logit + draw.doubt(step);
      const auto score = [&](f32v value) QMOE_LAMBDA {
        value = fma(value, splat(draw.factor), noise);
        return lane_numbers() >= int32_t(vocabulary_ - at) ? splat(-kInfinity)
               : value == value                            ? value
                                                           : splat(kInfinity);
      };
      if (!n) likely = most = splat(-kInfinity);
      const f32v bound = score(fma(abs(upper), splat(kRounding), upper));
      store(most_.get() + row * panels_ * kPanel + at, bound);
      likely = max(score(logit), likely), most = max(bound, most);
      if (n + kLanes < kPanel) return;
      panel_likely_[row * panels_ + panel] = reduce_max(likely);
      panel_most_[row * panels_ + panel] = reduce_max(most);
    });
  }

  // Writes the jobs' logits. With `scores`, gives the least that each may score, and checks its estimate.
  bool compute(const std::vector<Job>& jobs, float* scores) const {
    bool fits = true;
#pragma omp parallel for reduction(&& : fits) if (jobs.size() > 1)
    for (size_t i = 0; i < jobs.size(); ++i) {
      const int64_t row = jobs[i].row, first = jobs[i].first;
      const Place place{0, first / kPanel}, next{0, jobs[std::min(i + 1, jobs.size() - 1)].first / kPanel};
      const int64_t count = jobs[i].is_panel ? std::min<int64_t>(kPanel, vocabulary_ - first) : 1;
      const char *exact = exact_row(row), *rough = rough_row(row);
      float logits[kPanel];
      if (!jobs[i].is_panel) logits[0] = head_.multiply_float_row(first, exact);
      else
        head_.multiply(place, next, &exact, 1, nullptr,
                       [&](int, int n, f32v value) { store(logits + n, value); });
      with_float_type(dtype_, [&]<class T>(T) {
        T* to = reinterpret_cast<T*>(out_) + row * vocabulary_ + first;
        for (int n = 0; n < count; n += kLanes) {
          store(to + n, load(logits + n), count - n);
          store(to + n, load(to + n, count - n) * sketch_.scale, count - n);
        }
      });
      if (!scores) continue;
      const Draw& draw = draws_[row];
      rough_.multiply(place, place, &rough, 1, nullptr, [&](int, int n, f32v product) {
        const f32v step = load(sketch_.steps + first + n), logit = load(logits + n);
        const i32v near = abs(logit - draw.estimate(step, product)) <= draw.doubt(step);
        const f32v least = fma(abs(logit), splat(-kRounding), logit) * draw.factor;
        for (int lane = 0; lane < kLanes && n + lane < count; ++lane) {
          fits = fits && near[lane];
          scores[i * kPanel + n + lane] = least[lane] + (draw.keep ? 0 : draw.noise.of(first + n + lane));
        }
      });
    }
    return fits;
  }

  const Sketch& sketch_;
  const Projection &head_,
      rough_{*sketch_.format, sketch_.codes, nullptr, nullptr, {}, DType::BF16, Role::COARSE};
  const int64_t vocabulary_;
  std::vector<Draw> draws_;
  const DType dtype_;
  char* const out_;
  const int64_t rows_ = draws_.size(), panels_ = ceil_div(vocabulary_, kPanel);
  const Buffer<char> rough_rows_{rows_ * rough_.inputs.row_bytes},
      exact_rows_{rows_ * head_.inputs.row_bytes};
  const Buffer<float> most_{rows_ * panels_ * kPanel};  // that each token may score
  // For each row and panel: its tokens' best estimated score, and the most that any of them may score.
  std::vector<float> panel_likely_ = std::vector<float>(rows_ * panels_), panel_most_ = panel_likely_;
};

}  // namespace

// x [rows, the head's columns] -> out [rows, vocabulary], which is -inf where a logit is left out.
QMOE_EXPORT int qmoe_screen(const void* address, const Format* format, const char* weights,
                            const float* row_scale, const char* x, DType dtype, int64_t rows, char* out,
                            int64_t vocabulary, const int64_t* keeps, const float* temperatures,
                            const int64_t* seeds, const int64_t* positions, int64_t* computed) {
  return guarded([&] {
    if (rows > kMaxTokens) throw std::invalid_argument("too many rows to screen");
    const Sketch& sketch = *static_cast<const Sketch*>(address);
    std::vector<Draw> draws;
    for (int64_t row = 0; row < rows; ++row)
      draws.push_back(
          {keeps[row], keeps[row] ? 1 : sketch.scale / temperatures[row], Noise(seeds[row], positions[row])});
    const Projection head(*format, weights, row_scale, nullptr, {}, dtype, Role::COARSE);
    *computed = Screen(sketch, head, vocabulary, draws, dtype, out).run(x);
  });
}

}  // namespace qmoe
