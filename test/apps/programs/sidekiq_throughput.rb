# Sidekiq: for each line on stdin, which has the round's milliseconds, enqueues
# jobs from 10 threads, processes them with 10 threads, and reports the jobs per
# second of both phases. The workers fetch from three queues, in this process.
require "json"
require "sidekiq"
require "sidekiq/cli"
require "sidekiq/launcher"

THREAD_COUNT = 10
QUEUES = %w[critical default low].freeze
COMPLETIONS = Thread::Queue.new
# Jobs wait for this lock, which the main thread holds while it enqueues.
START_LOCK = Mutex.new

class EmptyJob
  include Sidekiq::Worker

  def perform(_number)
    START_LOCK.synchronize { COMPLETIONS << true }
  end
end

def read_clock = Process.clock_gettime(Process::CLOCK_MONOTONIC)

# Returns the job count that the block returns, and that count per second.
def measure_rate
  start_time = read_clock
  job_count = yield
  [job_count, job_count / (read_clock - start_time)]
end

def enqueue_jobs(deadline)
  Array.new(THREAD_COUNT) do
    Thread.new do
      job_count = 0
      EmptyJob.set(queue: QUEUES.sample).perform_async(job_count += 1) while read_clock < deadline
      job_count
    end
  end.sum(&:value)
end

$VERBOSE = nil
reports = IO.new(3, "w")
Sidekiq.logger.level = :error
Sidekiq.redis = {url: "redis://127.0.0.1:#{Integer(ARGV[0])}/0", size: 2 * THREAD_COUNT + 5}
Sidekiq.options.merge!(queues: QUEUES.dup, concurrency: THREAD_COUNT, strict: true)
Sidekiq::Launcher.new(Sidekiq.options).run

$stdin.each_line do |line|
  job_count, added_rate = START_LOCK.synchronize { measure_rate { enqueue_jobs(read_clock + Float(line) / 2000) } }
  _, processed_rate = measure_rate { job_count.times { COMPLETIONS.pop } }
  reports.syswrite(JSON.generate(added: added_rate, processed: processed_rate))
end
exit!(0)
