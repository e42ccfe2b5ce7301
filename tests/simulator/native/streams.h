// Streams. Queued work runs as late as CUDA allows: when the host, or other work, waits for it.
// So a missing wait shows as stale data every time, where on hardware it would show now and then.
#pragma once

#include <deque>
#include <functional>
#include <set>

#include "memory.h"

struct Stream;

// All that was queued on a stream up to some moment.
struct Position {
  Stream* stream = nullptr;
  u64 number = 0;
};

struct Work {
  u64 number;
  std::vector<Position> after;
  std::function<void()> run;
};

struct Stream {
  enum Kind { DEFAULT, BLOCKING, NON_BLOCKING };
  Kind kind;
  int device;
  std::deque<Work> queue;
};

class Queues {
 public:
  u64 next_number = 1;

  Position end_of(Stream& stream) const { return {&stream, next_number - 1}; }

  // The default stream and the blocking ones of its device wait for each other.
  std::vector<Position> implied_by(Stream& stream) const {
    std::vector<Position> found;
    for (Stream* other : busy) {
      bool are_tied = (stream.kind == Stream::DEFAULT && other->kind == Stream::BLOCKING) ||
                      (stream.kind == Stream::BLOCKING && other->kind == Stream::DEFAULT);
      if (are_tied && other->device == stream.device) found.push_back(end_of(*other));
    }
    return found;
  }

  void add(Stream& stream, std::function<void()> run, Position event = {}) {
    std::vector<Position> after = implied_by(stream);
    after.push_back(event);
    stream.queue.push_back({next_number++, std::move(after), std::move(run)});
    busy.insert(&stream);
  }

  bool is_done(Position position) const {
    return !position.stream || position.stream->queue.empty() ||
           position.stream->queue.front().number > position.number;
  }

  // These return whether there was anything to wait for.
  bool finish(Position position) {
    if (is_done(position)) return false;
    auto& queue = position.stream->queue;
    while (!is_done(position)) {
      for (Position earlier : queue.front().after) finish(earlier);
      queue.front().run();
      queue.pop_front();
    }
    if (queue.empty()) busy.erase(position.stream);
    return true;
  }

  bool finish(Stream& stream) {
    bool waited = false;
    if (stream.kind == Stream::DEFAULT) {
      for (Position position : implied_by(stream)) waited |= finish(position);
    }
    return finish(end_of(stream)) || waited;
  }

  // The stream that was fed last goes first. A negative device stands for all.
  bool finish_device(int device) {
    std::map<u64, Stream*, std::greater<>> latest;
    for (Stream* stream : busy) {
      if (device < 0 || stream->device == device) latest[stream->queue.back().number] = stream;
    }
    for (auto [number, stream] : latest) finish({stream, number});
    return !latest.empty();
  }

  u64 oldest_number() const {
    u64 oldest = next_number;
    for (Stream* stream : busy) oldest = std::min(oldest, stream->queue.front().number);
    return oldest;
  }

 private:
  std::set<Stream*> busy;
};
