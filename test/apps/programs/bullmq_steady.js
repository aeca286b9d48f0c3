// BullMQ: adds and processes jobs until standard input ends, then requires that
// each was stored, run and completed exactly once. Any error that reaches the
// library is a failure, even one that it would retry.
const assert = require('assert');
const { Queue, Worker } = require('bullmq');
const { host, port, runProgram, waitUntil } = require('./harness');

const maxBacklog = 200;

runProgram('bullmq_steady', async (abort) => {
  const options = { connection: { host, port } };
  const queue = new Queue('orders', options).on('error', abort);
  const ran = [];
  const completed = [];
  const processJob = async (job) => {
    ran.push(job.data.n);
    return job.data.n;
  };
  const workers = [1, 2].map(() =>
    new Worker('orders', processJob, { ...options, concurrency: 4 })
      .on('error', abort)
      .on('failed', (job, err) => abort(err))
      .on('stalled', (id) => abort(`job ${id} stalled`))
      .on('completed', (job) => completed.push(job.data.n)));

  let adding = true;
  process.stdin.on('end', () => { adding = false; }).resume();
  const added = [];
  while (adding) {
    const n = added.length;
    const job = await queue.add('order', { n }, { delay: n % 10 === 0 ? 20 : 0 });
    // Ids come from a counter on the server, so an add that ran twice leaves a gap.
    assert.equal(job.id, String(n + 1));
    added.push(n);
    await waitUntil(() => added.length - completed.length < maxBacklog);
  }
  await waitUntil(() => completed.length >= added.length);
  await Promise.all(workers.map((worker) => worker.close()));

  const sortNumbers = (numbers) => numbers.sort((a, b) => a - b);
  assert.deepStrictEqual(sortNumbers(ran), added, 'jobs run');
  assert.deepStrictEqual(sortNumbers(completed), added, 'jobs completed');
  const stored = await queue.getCompleted(0, -1);
  assert.deepStrictEqual(sortNumbers(stored.map((job) => job.returnvalue)), added, 'results stored');
  assert.equal(await queue.getJobCountByTypes('waiting', 'active', 'delayed', 'failed'), 0);
  return `${added.length} jobs, each once`;
});
