-- Extends rules_keyspace.lua for a run in an emulated database. In any other run, database is nil.
local confine_base = confine
function confine(call, at)
  local pattern, length = call[at], confine_base(call, at)
  -- A pattern without a wildcard has been mapped as a key.
  if not database or not string.find(pattern, '[*?[\\]') then return length end
  call[at] = string.sub(home, 1, 16) .. call[at]
  return length + 16
end

function under_rules.sort_prefix(pattern)
  local found, head = sort_prefix(pattern), string.match(pattern, '^([^*%z]*)%*')
  if not database or not head then return found end
  if string.find(found .. head, '^[^{]*{[^}]+}') then return get_database_prefix(found .. head, pattern) .. found end
  -- A node rejects a pattern that has a wildcard in its hash tag.
  return '{.????}v1db' .. database .. ':' .. found
end

local function require_current(call, index)
  if tostring(index) ~= string.match(database, '[1-9].*') then
    refuse('ERR ' .. string.upper(call[1]) .. ' inside a script cannot reach another database from an emulated one. Send it as a command of its own')
  end
end

function handlers.move(call)
  if database then require_current(call) end
end
handlers.swapdb = handlers.move

handlers.select = function(call)
  if not database or call.n ~= 2 or not redis.acl_check_cmd('select', call[2]) then return end
  require_current(call, call[2])
  return true, {ok = 'OK'}
end

function handlers.copy(call)
  for i = 4, database and call.n - 1 or 0 do
    if option(call[i]) == 'db' then
      require_current(call, call[i + 1])
      call[i + 1] = 0
    end
  end
end
