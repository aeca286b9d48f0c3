-- Releases the lock KEYS[1] if ARGV[1] owns it. Returns 1 if it did, else 0.
if redis.call('GET', KEYS[1]) ~= ARGV[1] then
  return 0
end
return redis.call('DEL', KEYS[1])
