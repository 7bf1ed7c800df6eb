// Shares numbered tasks among threads. No task's result depends on which thread takes it.
#pragma once

#include <pthread.h>

#include <atomic>
#include <new>
#include <vector>

#include "ampmigrate.h"

class Tasks {
 public:
  explicit Tasks(int64_t count) : count_(count) {}
  bool any_left() const { return next_ < count_; }
  bool take(int64_t& task) { return (task = next_++) < count_; }

 private:
  const int64_t count_;
  std::atomic<int64_t> next_{0};
};

inline void on_each_thread(const ampmigrate_threads& threads, void (*body)(void*), void* data) {
  // Always the whole team: OpenMP ends the threads that a smaller one leaves out.
  if (threads.openmp_parallel) return threads.openmp_parallel(body, data, threads.count, 0);
  struct Call {
    void (*body)(void*);
    void* data;
  } call{body, data};
  auto start = [](void* each) -> void* {
    static_cast<Call*>(each)->body(static_cast<Call*>(each)->data);
    return nullptr;
  };
  std::vector<pthread_t> others(threads.count - 1);
  size_t started = 0;  // If the system refuses a thread, the rest do its share.
  while (started < others.size() && !pthread_create(&others[started], nullptr, start, &call))
    ++started;
  body(data);
  while (started) pthread_join(others[--started], nullptr);
}

// Calls work(Tasks&) on each thread, which sets up its buffers and takes tasks until none is left.
template <class Work>
void share(const ampmigrate_threads& threads, int64_t count, Work work) {
  struct Job {
    Work& work;
    Tasks tasks;
    std::atomic<bool> out_of_memory{false};
  } job{work, Tasks(count)};
  auto body = [](void* data) {
    Job& job = *static_cast<Job*>(data);
    try {
      if (job.tasks.any_left()) job.work(job.tasks);
    } catch (const std::bad_alloc&) {
      job.out_of_memory = true;
    }
  };
  if (threads.count > 1 && count > 1)
    on_each_thread(threads, body, &job);
  else
    body(&job);
  if (job.out_of_memory) throw std::bad_alloc();
}

template <class Work>
void for_each_task(const ampmigrate_threads& threads, int64_t count, Work work) {
  share(threads, count, [&](Tasks& tasks) {
    for (int64_t task; tasks.take(task);) work(task);
  });
}
