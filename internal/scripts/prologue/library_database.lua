-- Extends library_mapping.lua with the callbacks of wrapper functions for emulated databases.
local reset_mapping = reset
function reset()
  reset_mapping()
  database = nil
end

local function in_database(callback)
  return function(keys, arguments)
    reset()
    local mapping = table.remove(arguments)
    -- A call context begins with a letter.
    if not string.find(mapping, '^%d') then context, mapping = mapping, table.remove(arguments) end
    rules = string.sub(mapping, 5)
    patterns = patterns_of[rules]
    if not patterns then
      patterns = {}
      for pattern in string.gmatch(rules, '([^\t]*)\t[^\n]*\n') do patterns[#patterns + 1] = pattern end
      patterns_of[rules] = patterns
    end
    enter_database(keys, string.sub(mapping, 1, 4))
    publish()
    return callback(keys, arguments)
  end
end

-- named is the table argument of redis.register_function, or false.
local function register_for_databases(register, named, name, callback)
  if not named then return register(database_prefix .. name, in_database(callback)) end
  named.function_name, named.callback = database_prefix .. name, in_database(callback)
  register(named)
  named.function_name, named.callback = name, callback
end
