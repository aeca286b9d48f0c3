// ioredis: for each line on stdin, reports the commands per second of 200 concurrent
// callers with auto-pipelining, and the connections per second of one caller.
const Redis = require('ioredis');
const { host, port, runProgram, runRounds, runConcurrently } = require('./harness');

runProgram('ioredis_throughput', async (abort) => {
  const redis = new Redis({ host, port, enableAutoPipelining: true }).on('error', abort);
  redis.defineCommand('addScore', { numberOfKeys: 1, lua: "return redis.call('ZINCRBY', KEYS[1], 1, ARGV[1])" });
  const commands = [
    (id) => redis.get(`session:${id}`),
    (id) => redis.set(`session:${id}`, 'v'.repeat(id % 300), 'EX', 60),
    (id) => redis.hset(`user:${id}`, 'visited', Date.now()),
    (id) => redis.hgetall(`user:${id}`),
    (id) => redis.mget(`session:${id}`, `session:${id + 1}`),
    (id) => redis.incr(`views:${id}`),
    (id) => redis.addScore(`scores:${id % 10}`, id),
  ];
  const connect = async () => {
    const client = new Redis({ host, port }).on('error', abort);
    await client.get('session:0');
    client.disconnect();
  };
  return runRounds(async (milliseconds) => ({
    commands: (await runConcurrently(200, milliseconds / 2, (n) => commands[n % commands.length](n % 5000))).rate,
    connections: (await runConcurrently(1, milliseconds / 2, connect)).rate,
  }));
});
