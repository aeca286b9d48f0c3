-- The part of slot_check.lua for a module's command, whose keys only the server knows.
if name:find('.', 1, true) and select(2, pcall(redis.acl_check_cmd, 'command', 'getkeys', ...)) == true then
  call = redis.pcall('command', 'getkeys', ...)
  check_keys(1, #call, 1)
end
